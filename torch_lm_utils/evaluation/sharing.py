"""How many sequences share a pass over the weights."""

_MAX_SESSIONS = 16
_CACHED_TOKENS = 8192


def sessions_for(longest: int) -> int:
    """How many sequences of up to `longest` tokens to run together, with bounded memory for caches."""
    return min(max(_CACHED_TOKENS // longest, 1), _MAX_SESSIONS)
