"""Ctrl-C at a chosen place."""

import itertools
import sys
from pathlib import Path

import torch_lm_utils

PACKAGE = str(Path(torch_lm_utils.__file__).parent)
# These hold no state, and have most of the calls. All else counts, so that a new folder cannot be missed.
STATELESS = tuple(f"{PACKAGE}/{name}" for name in ("text/", "models/", "lora/", "quant/", "ops/", "storage/"))
BLOCKS = ("attention", "feed_forward", "forward", "linear", "mask", "modules", "recurrent", "rotary")
STATELESS += tuple(f"{PACKAGE}/decoder/{name}.py" for name in BLOCKS)
assert all(Path(path).exists() for path in STATELESS)


def interrupted(work, point):
    """Whether `work` reached its `point`-th place where Python handles signals, and got Ctrl-C there.

    Those are the start of a function and the end of a native call.
    """
    places = itertools.count()

    def profile(frame, event, argument):
        code = frame.f_code
        stateful = code.co_filename.startswith(PACKAGE) and not code.co_filename.startswith(STATELESS)
        is_place = event == "c_return" or (event == "call" and code.co_name != "<genexpr>")
        if stateful and is_place and next(places) == point:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False
