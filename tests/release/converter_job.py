"""Runs llama.cpp's converter several times in one process, as it is slow to import.

Its arguments are llama.cpp's folder, and a JSON list of the converter's own arguments for each run.
"""

import json
import sys

sys.path.insert(0, sys.argv[1])

import convert_hf_to_gguf
from conversion import base, gemma, phi

# The converter insists on each family's real tokenizer. Only that is relaxed, so that all take a tiny one.
base.TextModel.get_vocab_base_pre = lambda self, tokenizer: "smollm"
for model in (gemma.Gemma2Model, gemma.Gemma4Model, phi.Phi3MiniModel):
    model.set_vocab = base.TextModel.set_vocab

for arguments in json.loads(sys.argv[2]):
    sys.argv = ["convert_hf_to_gguf.py", *arguments]
    convert_hf_to_gguf.main()
