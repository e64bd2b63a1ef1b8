"""Progress bars for work that a person waits on."""

from collections.abc import Iterable
from typing import TypeVar

Item = TypeVar("Item")


def progress(items: Iterable[Item], description: str, *, total: int | None = None) -> Iterable[Item]:
    """Yield `items`, with a bar on stderr once they have taken half a second.

    The switch for download bars, `HF_HUB_DISABLE_PROGRESS_BARS=1`, silences these too.
    """
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled
    from tqdm import tqdm

    silent = are_progress_bars_disabled()
    return tqdm(items, desc=description, total=total, unit="tensor", delay=0.5, leave=False, disable=silent)
