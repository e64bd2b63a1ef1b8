"""Progress bars for work that a person waits on."""

import sys
import warnings
from collections.abc import Iterable
from functools import cache
from typing import Any, TypeVar

Item = TypeVar("Item")


def progress(
    items: Iterable[Item], description: str, *, total: int | None = None, unit: str = "tensor"
) -> Iterable[Item]:
    """Yield `items`, with a bar in a terminal or a notebook once they have taken half a second.

    The switch for download bars, `HF_HUB_DISABLE_PROGRESS_BARS=1`, silences these too.
    """
    if not ("ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())):
        return items
    tqdm = import_tqdm()
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled

    if are_progress_bars_disabled():
        return items
    bar: Iterable[Item] = tqdm(items, desc=description, total=total, unit=unit, delay=0.5, leave=False)
    return bar


@cache
def import_tqdm() -> Any:
    """The bar that suits the display. Call this before importing the hub's client, which uses it too.

    In a notebook without ipywidgets, the first import would warn about a package that we do not need.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "IProgress not found")
        from tqdm.auto import tqdm
    return tqdm
