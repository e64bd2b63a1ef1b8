"""Results as Markdown tables and as a chart."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

OURS, PEER, TRANSFORMERS = "torch_lm_utils", "llama.cpp", "transformers"
MISSED = "**missed**"
_COLOURS = {OURS: "#d9541e", PEER: "#52708c"}


class Point(NamedTuple):
    """One format of one engine. The rates are in tokens/s."""

    engine: str
    format: str
    kl: float
    decode: float
    prefill: float


@dataclass
class Table:
    """Rows of text by column name. `points` are for the chart."""

    title: str
    note: str
    rows: list[dict[str, str]] = field(default_factory=list)
    points: list[Point] = field(default_factory=list)

    def markdown(self) -> str:
        columns = list(dict.fromkeys(column for row in self.rows for column in row))
        lines = [columns, ["---"] * len(columns), *([row.get(c, "") for c in columns] for row in self.rows)]
        return f"## {self.title}\n\n{self.note}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def verdict(target: str, met: bool) -> dict[str, str]:
    """The last two columns of a row."""
    return {"target": target, "verdict": "met" if met else MISSED}


def draw_chart(table: Table, path: Path) -> None:
    """Tokens/s against KL, in a panel for decode and one for prefill."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.4), layout="constrained")
    figure.suptitle(table.title)
    for axes, phase in zip(figure.subplots(1, 2), ("decode", "prefill"), strict=True):
        everyone = [(p.kl, getattr(p, phase)) for p in table.points]
        for engine, colour in _COLOURS.items():
            points = [(p.kl, getattr(p, phase), p.format) for p in table.points if p.engine == engine]
            _draw_engine(axes, sorted(points), engine, colour, everyone)
        axes.set_xscale("symlog", linthresh=1e-3, linscale=0.4)
        axes.set_xticks([0, 1e-3, 1e-2, 1e-1], ["0", "0.001", "0.01", "0.1"])
        axes.set_xlim(-4e-4, 2 * max(point.kl for point in table.points))
        axes.set_ylim(0, 1.12 * max(getattr(point, phase) for point in table.points))
        axes.set_title(f"{phase.capitalize()}, tokens/s", fontsize=11)
        axes.set_xlabel("error: KL against float32 (lower is better)")
        axes.grid(color="#eceff1")
        axes.spines[["top", "right"]].set_visible(False)
    handles, labels = axes.get_legend_handles_labels()
    labels[0] += " (* calibrated)"
    figure.legend(handles, labels, loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=150)


def _draw_engine(
    axes: Any,
    points: list[tuple[float, float, str]],
    engine: str,
    colour: str,
    everyone: list[tuple[float, float]],
) -> None:
    """From `(kl, rate, format)`, in order. A line joins the formats that no more accurate one outruns."""
    frontier: list[tuple[float, float]] = []
    for kl, rate, name in points:
        if not frontier or rate > frontier[-1][1]:
            frontier.append((kl, rate))
        axes.plot(kl, rate, "o", color=colour)
        is_under_a_neighbour = any(kl / 2 < x < 2 * kl and rate < y < 1.2 * rate for x, y in everyone)
        offset = (0, -14 if is_under_a_neighbour else 7)
        axes.annotate(name, (kl, rate), offset, textcoords="offset points", ha="center", color=colour, size=9)
    axes.plot(*zip(*frontier, strict=True), "o-", color=colour, linewidth=1.2, label=engine)
