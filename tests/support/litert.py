"""LiteRT-LM's stock engine, in a process that can import neither our package nor torch."""

import json
import subprocess
import sys
from itertools import takewhile

import torch

from support.parity import assert_close, reference_greedy
from support.tiny import reference_logits, save_tiny, tiny_model
from support.tokenizers import add_tokenizer

_RUNNER = """
import json, sys
sys.modules["torch_lm_utils"] = sys.modules["torch"] = None
import litert_lm

engine = litert_lm.Engine(sys.argv[1], backend=litert_lm.Backend.CPU(thread_count=1), cache_dir=":nocache")

def run(prompt=None, target=None, chat=None, system=None, sidecar=None, count=12):
    options = {"max_output_tokens": count, "lora_config": sidecar and litert_lm.LoraConfig(lora_path=sidecar)}
    if chat:
        with engine.create_conversation(system_message=system, **options) as conversation:
            replies = (conversation.send_message(text)["content"][0]["text"] for text in chat)
            return [[reply, conversation.token_count] for reply in replies]
    with engine.create_session(apply_prompt_template=False, **options) as session:
        session.run_prefill([prompt])
        if target:
            return session.run_text_scoring([target], store_token_lengths=True).token_scores[0]
        return session.run_decode().texts[0]

print(json.dumps([run(**job) for job in json.load(sys.stdin)]))
"""
# With a token batch of 8: under it, over it with a rest, and over twice that.
PROMPTS = ("Hi", "The cat sat.", "It was late, and the rain had not let up.")
_ASCII = [*map(chr, range(33, 127)), "Ġ", "Ċ"]
TARGET = " Then she went in."


def run_engine(folder, jobs):
    """Each job's result in one engine: a `prompt`'s greedy text, the log-probabilities of a `target` after
    it, or for each message of a `chat` the reply and the number of tokens so far."""
    command = [sys.executable, "-c", _RUNNER, folder / "model.litertlm"]
    result = subprocess.run(command, input=json.dumps(jobs, default=str), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]
    return json.loads(result.stdout)


def reference_scores(oracle, tokenizer, prompt):
    """The log-probabilities of `TARGET`'s tokens after the prompt."""
    ids, target = tokenizer.encode(prompt), tokenizer.encode(TARGET, add_special_tokens=False)
    logits = reference_logits(oracle, ids + target)[len(ids) - 1 : -1]
    return logits.log_softmax(1)[range(len(target)), target]


def reference_text(oracle, tokenizer, ids, count=12):
    reply = reference_greedy(oracle, ids, count)
    return tokenizer.decode(takewhile(lambda token: token not in tokenizer.eos_token_ids, reply))


def assert_engine_follows(folder, tokenizer, tunes):
    """Greedy texts and log-probabilities for each (sidecar, oracle), one after another in one engine."""
    cases = [(sidecar, oracle, prompt) for sidecar, oracle in tunes for prompt in PROMPTS]
    jobs = [{"prompt": prompt, "sidecar": sidecar} for sidecar, _, prompt in cases]
    results = run_engine(folder, jobs + [job | {"target": TARGET} for job in jobs])
    for (_, oracle, prompt), text, scores in zip(cases, results, results[len(cases) :], strict=False):
        assert_close(torch.tensor(scores), reference_scores(oracle, tokenizer, prompt))
        assert text == reference_text(oracle, tokenizer, tokenizer.encode(prompt))


def save_writer(folder, family="llama", **settings):
    """A tiny checkpoint that writes only whole characters. The engine holds back a part of one."""
    oracle = tiny_model(family, vocab_size=5 + len(_ASCII), **settings)
    add_tokenizer(save_tiny(oracle, folder), alphabet=_ASCII, merges=())
    return oracle
