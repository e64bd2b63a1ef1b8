"""`expand_buffer` against `F.pad`, and `combine_embeddings` against `torch.cat`, from 64 kB to 256 MB.

The target is at most 10% over torch, and to beat `F.pad` on large KV caches. The two take turns in bursts.
`--alternate` swaps after every call instead.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

import torch
import torch.nn.functional as F

from torch_lm_utils import ops

Call = Callable[[], object]
ROUNDS = 7
BURST_SECONDS = 0.01


def cases(device: str) -> Iterator[tuple[str, float, Call, Call]]:
    """Each case's name, the megabytes that it writes, our call and torch's."""
    for megabytes in (1 / 16, 1, 4, 16, 64, 256):
        length = int(megabytes * 512)
        for name, kept in (("expand, doubled", length // 2), ("expand, by an eighth", length * 8 // 9)):
            cache = torch.ones(2, 8, kept, 64, dtype=torch.float16, device=device)
            ours = partial(ops.expand_buffer, cache, [2, 8, length, 64])
            yield name, megabytes, ours, partial(F.pad, cache, (0, 0, 0, length - kept))
        for name, batch in (("combine 4 items", 1), ("combine 4 batches", 4)):
            items = [torch.ones(batch, int(megabytes * 64) // batch, 1024, device=device) for _ in range(4)]
            yield name, megabytes, partial(ops.combine_embeddings, items), partial(torch.cat, items, dim=-2)


def compare(calls: tuple[Call, Call], device: str, alternate: bool) -> list[float]:
    """Each call's median time in microseconds."""
    times: dict[Call, list[float]] = {call: [] for call in calls}
    for _ in range(ROUNDS):
        for burst in [calls] if alternate else [(call,) for call in calls]:
            deadline = time.perf_counter() + BURST_SECONDS
            while time.perf_counter() < deadline:
                for call in burst:
                    start = time.perf_counter()
                    call()
                    if device != "cpu":
                        torch.cuda.synchronize()
                    times[call].append(time.perf_counter() - start)
    return [median(times[call]) * 1e6 for call in calls]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--alternate", action="store_true")
    arguments = parser.parse_args()
    print(f"{arguments.device}, {torch.get_num_threads()} threads")
    print(f"{'':22}{'MB':>7}{'ours, us':>11}{'torch, us':>11}{'ratio':>7}  target")
    for name, megabytes, *calls in cases(arguments.device):
        ours, theirs = compare((calls[0], calls[1]), arguments.device, arguments.alternate)
        limit = theirs if name.startswith("expand") and megabytes >= 64 else 1.1 * theirs
        verdict = "met" if ours <= limit else "MISSED"
        print(f"{name:22}{megabytes:7g}{ours:11,.1f}{theirs:11,.1f}{ours / theirs:7.2f}  {verdict}")


if __name__ == "__main__":
    main()
