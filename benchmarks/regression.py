"""Compare this checkout's speed with that of another install, such as the last release's.

Each runs in a process of its own. They take short turns, so that the machine's drift touches both alike, and
each figure is the median of the ratios between neighbouring turns.
"""

import argparse
import json
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmarks.checkpoints import LARGE, MEDIUM, SMALL, checkpoint, prose_ids
from benchmarks.report import MISSED, Table, verdict

# A name, then the model, its format, the prompt's length, and how many sessions there are with adapters.
CASES = {
    "360M, 16-bit": (MEDIUM, None, 512, 0),
    "360M, int8": (MEDIUM, "int8", 512, 0),
    "360M, int4": (MEDIUM, "int4", 512, 0),
    "135M, int8": (SMALL, "int8", 512, 0),
    "135M, int8, 4,096 tokens": (SMALL, "int8", 4096, 0),
    "1B, 16-bit": (LARGE, None, 512, 0),
    "1B, int8": (LARGE, "int8", 512, 0),
    "1B, int4": (LARGE, "int4", 512, 0),
    "360M, int8, an adapter": (MEDIUM, "int8", 512, 1),
    "360M, int8, eight adapters": (MEDIUM, "int8", 64, 8),
}
_WORKER = Path(__file__).with_name("regression_worker.py")
_DECODE_TURNS_PER_ROUND = 8


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.regression", description=__doc__)
    parser.add_argument("python", help="the interpreter of an environment that has the other install")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--repeats", type=int, default=7, help="rounds of prefill (default 7)")
    options = parser.parse_args()
    table = Table("Against the other install", "Our speed over its speed.")
    for name in options.cases:
        ratios = _compare([sys.executable, options.python], CASES[name], options.repeats)
        cells = {phase: f"{ratio:.3f}x" for phase, ratio in ratios.items()}
        table.rows.append({"case": name} | cells | verdict("0.97x", min(ratios.values()) >= 0.97))
        print(table.rows[-1], file=sys.stderr)
    print(table.markdown())
    return int(MISSED in table.markdown())


def _compare(pythons: list[str], case: tuple[str, str | None, int, int], repeats: int) -> dict[str, float]:
    model, quantize, length, adapters = case
    setup = json.dumps([str(checkpoint(model)), quantize, prose_ids(length), adapters])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        workers = [stack.enter_context(subprocess.Popen([python, _WORKER], **pipes)) for python in pythons]

        def seconds(worker: subprocess.Popen, line: str) -> float:
            print(line, file=worker.stdin, flush=True)
            answer = float(worker.stdout.readline())
            time.sleep(0.005)  # Until its threads have stopped spinning.
            return answer

        def ratio(phase: str, turn: int) -> float:
            times = {worker: seconds(worker, phase) for worker in workers[:: 1 if turn % 2 else -1]}
            return times[workers[1]] / times[workers[0]]

        for worker in workers:
            seconds(worker, setup)
        turns = {"prefill": repeats, "decode": repeats * _DECODE_TURNS_PER_ROUND}
        return {phase: median(ratio(phase, turn) for turn in range(count)) for phase, count in turns.items()}


if __name__ == "__main__":
    sys.exit(main())
