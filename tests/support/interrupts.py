"""Ctrl-C at a chosen place."""

import itertools
import sys


def interrupted(work, point):
    """Whether `work` reached its `point`-th place where Python handles signals, and got Ctrl-C there.

    Those are the start of a function and the end of a native call. Only code that holds state counts.
    """
    places = itertools.count()

    def profile(frame, event, argument):
        code = frame.f_code
        stateful = "torch_lm_utils/runtime" in code.co_filename or code.co_filename.endswith(
            ("kv_cache.py", "/state.py", "/base.py")
        )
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
