"""Counting the work that a call does."""

from contextlib import contextmanager
from unittest import mock

from torch_lm_utils.decoder.backends.base import Backend


@contextmanager
def step_sizes():
    """Gives a list that gains the number of tokens in each step that any backend takes."""
    sizes, step = [], Backend.step

    def counted(self, segments, *arguments):
        sizes.append(sum(segment.tokens for segment in segments))
        return step(self, segments, *arguments)

    with mock.patch.object(Backend, "step", counted):
        yield sizes
