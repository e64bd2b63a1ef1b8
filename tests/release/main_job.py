"""The main job, for an installed package: `python main_job.py MODEL ADAPTER QUESTION`. It prints JSON."""

import json
import sys
from importlib.resources import files

import torch

import torch_lm_utils as tlu

source, adapter_folder, question = sys.argv[1:]
model, adapter = tlu.load_model(source), tlu.load_adapter(adapter_folder)
session = model.session(adapter=adapter, chunks=2, token_batch=16, cache_dtype=torch.float32)
answer = "".join(session.chat(question, max_new_tokens=12, temperature=0))
prompt = model.tokenizer.apply_chat_template([{"role": "user", "content": question}])
session.reset()

tlu.external.save({"logits": session.feed(prompt)}, "logits.json")
logits = tlu.external.load("logits.json")["logits"]
tlu.load_model(source, quantize="int8").save("int8")
quantized = tlu.load_model("int8").session(adapter=adapter).feed(prompt)

report = {
    "info": tlu.info(),
    "file": tlu.__file__,
    "typed": (files(tlu) / "py.typed").is_file(),
    "answer": answer,
    "logits": tlu.ops.combine_embeddings([logits[None, None], quantized[None, None]]).flatten(0, -2).tolist(),
}
print(json.dumps(report))
