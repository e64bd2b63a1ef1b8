"""One side of `regression.py`. It uses only the public interface, so any release can run it.

The first line of input is the case, and each later one a phase. It answers each with the seconds it took.
"""

import json
import sys
import time
from pathlib import Path

from checkpoints import random_adapter

import torch_lm_utils as tlu

_DECODE_STEPS = 8


def main() -> None:
    folder, quantize, ids, count = json.loads(input())
    model = tlu.load_model(folder, quantize=quantize, backend="native")
    adapters = [random_adapter(Path(folder), seed) for seed in range(count)] or [None]
    sessions = [model.session(adapter=adapter) for adapter in adapters]

    def feed(tokens: list[int]) -> None:
        model.feed_batch(sessions, [tokens] * count) if count > 1 else sessions[0].feed(tokens)

    feed(ids)
    print(0, flush=True)
    for phase in map(str.strip, sys.stdin):
        # As in speed.py, decode follows a short prompt, unless the case is about a long one.
        kept = 0 if phase == "prefill" else len(ids) if len(ids) > 512 else 48
        for session in sessions:
            session.rollback(session.position - kept)
        started = time.perf_counter()
        for tokens in [ids] if phase == "prefill" else [[token] for token in ids[:_DECODE_STEPS]]:
            feed(tokens)
        print(time.perf_counter() - started, flush=True)


if __name__ == "__main__":
    main()
