"""Runs under transformers 4. For each folder in its arguments, it prints one line of JSON."""

import json
import sys

import torch
import transformers

assert transformers.__version__.startswith("4.")
for folder in sys.argv[1:]:
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
        ids = transformers.AutoTokenizer.from_pretrained(folder)("hi there").input_ids
        print(json.dumps({"ids": ids, "logits": model(torch.arange(5, 45)[None]).logits[0, -1].tolist()}))
    except Exception as error:
        print(json.dumps({"error": repr(error)}))
