"""Results as Markdown tables and as a chart."""

from dataclasses import dataclass, field
from pathlib import Path

OURS, PEER, TRANSFORMERS = "torch_lm_utils", "llama.cpp", "transformers"
MISSED = "**missed**"
_COLOURS = {OURS: "#d9541e", PEER: "#52708c", TRANSFORMERS: "#b4bcc4"}


@dataclass
class Table:
    """Rows of text by column name. `bars` holds tokens/s for the chart, by panel, format and engine."""

    title: str
    note: str
    rows: list[dict[str, str]] = field(default_factory=list)
    bars: dict[str, dict[str, dict[str, float]]] = field(default_factory=dict)

    def markdown(self) -> str:
        columns = list(dict.fromkeys(column for row in self.rows for column in row))
        lines = [columns, ["---"] * len(columns), *([row.get(c, "") for c in columns] for row in self.rows)]
        return f"## {self.title}\n\n{self.note}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def verdict(target: str, met: bool) -> dict[str, str]:
    """The last two columns of a row."""
    return {"target": target, "verdict": "met" if met else MISSED}


def draw_chart(table: Table, path: Path) -> None:
    """One panel of horizontal bars for each entry of `table.bars`."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    figure.suptitle(table.title)
    for axes, (panel, formats) in zip(figure.subplots(1, len(table.bars)), table.bars.items(), strict=True):
        position, centres, handles = 0.0, [], {}
        for rates in formats.values():
            centres.append(position + (len(rates) - 1) / 2)
            for engine, rate in rates.items():
                handles[engine] = axes.barh(position, rate, height=0.9, color=_COLOURS[engine])
                ratio = f"  ({rate / rates[PEER]:.2f}x)" if engine == OURS else ""
                axes.bar_label(handles[engine], [f"{rate:,.0f}{ratio}"], padding=3, fontsize=9)
                position += 1
            position += 0.6
        axes.set_yticks(centres, formats)
        axes.set_title(f"{panel}, tokens/s", fontsize=10)
        axes.invert_yaxis()
        axes.margins(x=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=len(handles), frameon=False)
    figure.savefig(path, dpi=150)
