"""What an adapter shows of itself, in a terminal or a notebook."""

import math
from collections.abc import Collection, Mapping
from statistics import median

from torch_lm_utils.display import Summary, format_bytes, listing
from torch_lm_utils.lora.update import PART_NAMES, Update

_WHOLE_PARTS = {"weight", "base_weight", "bias"}


def summarize(
    updates: Mapping[str, Update],
    format: str,
    filtered_out: Collection[str],
    tokenizer_files: Collection[str],
) -> Summary:
    low_rank = [update for update in updates.values() if update.rank]
    zero = [path for path, update in updates.items() if _is_zero(update)]
    whole = [path for path, update in updates.items() if _WHOLE_PARTS & update.tensors().keys()]
    shares = {path: update.kept for path, update in updates.items() if update.kept is not None}
    names = dict.fromkeys(path.split(".")[-1] for path in updates)
    size = sum(tensor.nbytes for update in updates.values() for tensor in update.tensors().values())
    facts = {
        "format": format,
        "modules": f"{len(updates):,} ({listing(names, limit=10)})",
        "ranks": listing([str(rank) for rank in sorted({update.rank for update in low_rank})]),
        "scales": listing(dict.fromkeys(_number(update.scale) for update in low_rank)),
        "size": format_bytes(size),
        "tokenizer": listing(tokenizer_files),
    }
    if shares:
        least = min(shares, key=shares.__getitem__)
        facts["kept"] = f"{median(shares.values()):.1%} in the median, and {shares[least]:.1%} in {least}"
    if whole:
        facts["replaced"] = f"{len(whole):,} ({listing(whole)})"
    if filtered_out:
        facts["filtered out"] = f"{len(filtered_out):,} ({listing(filtered_out)})"
    if zero:
        facts["warning"] = f"B is all zero (untrained?) in {len(zero):,} modules: {listing(zero)}"
    columns = ["module", "in", "out", "rank", "scale", "norm", *(["kept"] if shares else []), "notes"]
    cells = [{"module": path, **_cells(update)} for path, update in updates.items()]
    rows = [tuple(row.get(column, "") for column in columns) for row in cells]
    return Summary("Adapter", {name: fact for name, fact in facts.items() if fact}, columns, rows)


def _cells(update: Update) -> dict[str, object]:
    cells: dict[str, object] = {}
    notes = ["all-zero B"] if _is_zero(update) else []
    notes += [PART_NAMES[part] for part in update.tensors() if part in PART_NAMES]
    if update.rank:
        *experts, outputs, inputs = update.shape
        notes += [f"{count:,} experts" for count in experts]
        cells |= {"in": inputs, "out": outputs, "rank": update.rank}
        cells |= {"scale": _number(update.scale), "norm": _number(update.norm)}
    if update.kept is not None:
        cells["kept"] = f"{update.kept:.1%}"
    return cells | {"notes": ", ".join(notes)}


def _is_zero(update: Update) -> bool:
    return update.b is not None and not update.b.any()


def _number(value: float) -> str:
    return "unknown" if math.isnan(value) else f"{value:.4g}"
