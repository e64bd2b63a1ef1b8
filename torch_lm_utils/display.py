"""Compact summaries of objects, as text for a terminal and as HTML for a notebook."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from html import escape

_SHOWN_ROWS = 8
_FOLDED_ROWS = 1000


@dataclass(frozen=True)
class Summary:
    """A title, a few named facts, and optionally a table. Every value is shown with `str`."""

    title: str
    facts: Mapping[str, object] = field(default_factory=dict)
    columns: Sequence[str] = ()
    rows: Sequence[Sequence[object]] = ()

    def text(self, max_rows: int | None = _SHOWN_ROWS) -> str:
        """Aligned lines, with at most `max_rows` rows of the table."""
        lines = [self.title, *_aligned([(f"{name}:", value) for name, value in self.facts.items()])]
        shown = self.rows[:max_rows]
        if shown:
            lines += _aligned([self.columns, *shown])
        if len(shown) < len(self.rows):
            lines.append(f"  ... and {len(self.rows) - len(shown):,} more")
        return "\n".join(lines)

    def html(self) -> str:
        """Escaped HTML tables, with all but the first rows folded away."""
        parts = [f"<b>{escape(self.title)}</b>", _table((), list(self.facts.items()))]
        if self.rows:
            parts.append(_table(self.columns, self.rows[:_SHOWN_ROWS]))
        if rest := self.rows[_SHOWN_ROWS:]:
            cut = f", of which the first {_FOLDED_ROWS:,}" if len(rest) > _FOLDED_ROWS else ""
            folded = _table(self.columns, rest[:_FOLDED_ROWS])
            parts.append(f"<details><summary>{len(rest):,} more{cut}</summary>{folded}</details>")
        return f"<div>{''.join(parts)}</div>"


class Summarized:
    """Gives a class its `repr` and its notebook table from one `_summary` method."""

    def _summary(self) -> Summary:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._summary().text()

    def _repr_html_(self) -> str:
        return self._summary().html()


class CompletesKeys:
    """Makes Tab complete a mapping's keys in a notebook, as it does a dict's."""

    def _ipython_key_completions_(self: Iterable[str]) -> list[str]:
        return list(self)


def listing(items: Collection[str], separator: str = ", ", limit: int = 4) -> str:
    """The first few `items`, and how many more there are."""
    shown = list(items)[:limit]
    rest = [f"and {len(items) - limit:,} more"] if len(items) > limit else []
    return separator.join(shown + rest)


def format_bytes(count: float) -> str:
    """A size in decimal units, such as `269.0 MB`."""
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count:.0f} B"


def _aligned(rows: Sequence[Sequence[object]]) -> list[str]:
    cells = [[_printable(str(value)) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def _printable(text: str) -> str:
    """Names come from files, so keep their control characters away from the terminal."""
    return text if text.isprintable() else repr(text)


def _table(columns: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    def line(tag: str, values: Sequence[object]) -> str:
        cells = (f'<{tag} style="text-align:left">{escape(str(value))}</{tag}>' for value in values)
        return f"<tr>{''.join(cells)}</tr>" if values else ""

    return f"<table>{line('th', columns)}{''.join(line('td', row) for row in rows)}</table>"
