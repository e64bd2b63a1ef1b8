import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torch_lm_utils.text.replies.stop_strings import StopStrings


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.text("ab.", min_size=1, max_size=4), max_size=3), st.text("ab.", max_size=8))
def test_agrees_with_trying_every_position(strings, text):
    stops = StopStrings(strings)
    starts = [i for i in range(len(text)) if any(text.startswith(string, i) for string in strings)]
    assert stops.find(text) == min(starts, default=None)
    assert stops.could_start(text) == any(text.endswith(s[:n]) for s in strings for n in range(1, len(s)))


def test_one_string_is_not_a_list_of_characters():
    assert StopStrings("end").find("dine at the end") == len("dine at the ")
    assert not StopStrings(None)


@pytest.mark.parametrize(
    ("stop", "error"), [("", ValueError), (["a", ""], ValueError), ([2], TypeError), (2, TypeError)]
)
def test_bad_stop_strings_are_refused(stop, error):
    with pytest.raises(error, match="stop"):
        StopStrings(stop)
