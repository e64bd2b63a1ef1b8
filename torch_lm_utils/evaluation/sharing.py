"""What sequences can share: a prefix, and a pass over the weights."""

_MAX_SESSIONS = 16
_CACHED_TOKENS = 8192


def common_prefix(first: list[int], second: list[int]) -> list[int]:
    pairs = enumerate(zip(first, second, strict=False))
    return first[: next((i for i, (a, b) in pairs if a != b), len(second))]


def sessions_for(longest: int) -> int:
    """How many sequences of up to `longest` tokens to run together, with bounded memory for caches."""
    return min(max(_CACHED_TOKENS // longest, 1), _MAX_SESSIONS)
