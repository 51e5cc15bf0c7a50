"""Tables of plain strings, as text and as HTML. Whatever a string holds, it stays text."""

from __future__ import annotations

import html
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

# Greys with transparency and inherited text colours read well on light and dark pages alike.
_RULE = "1px solid rgba(128,128,128,0.5)"
_CELL = "padding:0.15em 0.7em;font-variant-numeric:tabular-nums;vertical-align:baseline"
_GRID = "border-collapse:collapse;margin:0;color:inherit;font:inherit"
_LONGEST_UNBROKEN = 24  # characters, which keeps a figure with its unit and a file with its line
# Control characters, lone surrogates, line breaks, and the marks that reorder the text round them.
_UNSAFE_CATEGORIES = frozenset({"Cc", "Cs", "Zl", "Zp"})
_UNSAFE_DIRECTIONS = frozenset({"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"})


@dataclass(frozen=True)
class Column:
    heading: str
    align: Literal["left", "right"] = "left"
    is_code: bool = False


@dataclass(frozen=True)
class Table:
    """A title, rows and notes, any of which may be empty. A column given as a string is aligned left.

    >>> print(to_text(Table("Kept", ["Value", Column("Size", "right")], [["logits", "12 MiB"]])))
    Kept
    Value     Size
    ------  ------
    logits  12 MiB
    """

    title: str
    columns: Sequence[str | Column]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()

    def __post_init__(self) -> None:
        for row in self.rows:
            if len(row) != len(self.columns):
                raise ValueError(f"The row {row!r} does not have the table's {len(self.columns)} columns.")


class Displayed:
    """Gives a class that defines `tables` its form in `print`, in IPython and in notebooks.

    With `@dataclass(repr=False)`, the plain Python prompt shows the tables too.
    """

    def tables(self) -> Sequence[Table]:
        raise NotImplementedError

    def __str__(self) -> str:
        return to_text(*self.tables())

    def __repr__(self) -> str:
        return str(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        return to_html(*self.tables())


def to_text(*tables: Table) -> str:
    """The tables with aligned columns. Nothing is cut short or coloured, so it suits logs too."""
    return "\n\n".join("\n".join(_lines(table)) for table in tables)


def to_html(*tables: Table) -> str:
    # Notebooks typeset whatever lies between two dollar signs, unless told not to.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(map(_html, tables))}</div>'


def printable(text: str) -> str:
    r"""`text` on one line, with anything that a terminal would act on spelt out.

    >>> print(printable("a\x1b[31m\nb"))
    a\x1b[31m\nb
    """
    if text.isprintable():
        return text
    return "".join(ascii(char)[1:-1] if _is_unsafe(char) else char for char in text)


def shortened(text: str, length: int = 60) -> str:
    return text if len(text) <= length else f"{text[: length - 3]}..."


def escape(text: str) -> str:
    """`text` for use inside an HTML element or a quoted attribute."""
    return html.escape(printable(text))


def _is_unsafe(char: str) -> bool:
    return (
        unicodedata.category(char) in _UNSAFE_CATEGORIES
        or unicodedata.bidirectional(char) in _UNSAFE_DIRECTIONS
    )


def _columns(table: Table) -> list[Column]:
    return [Column(column) if isinstance(column, str) else column for column in table.columns]


def _has_headings(table: Table) -> bool:
    return any(column.heading for column in _columns(table))


def _lines(table: Table) -> list[str]:
    from rich.cells import cell_len

    columns = _columns(table)
    headings = [[column.heading for column in columns]] if _has_headings(table) else []
    grid = [[printable(cell) for cell in row] for row in (*headings, *table.rows)]
    widths = [max((cell_len(row[index]) for row in grid), default=0) for index in range(len(columns))]
    if headings:
        grid.insert(1, ["-" * width for width in widths])

    def pad(cell: str, width: int, column: Column) -> str:
        space = " " * (width - cell_len(cell))
        return space + cell if column.align == "right" else cell + space

    title = [printable(table.title)] if table.title else []
    body = ["  ".join(map(pad, row, widths, columns)).rstrip() for row in grid]
    return [*title, *body, *map(printable, table.notes)]


def _look(cell: str, column: Column, tag: str) -> str:
    wrap = "pre" if len(cell) <= _LONGEST_UNBROKEN else "pre-wrap"
    font = ";font:0.9em monospace" if column.is_code and tag == "td" else ""
    return f"text-align:{column.align};white-space:{wrap}{font}"


def _html(table: Table) -> str:
    columns = _columns(table)

    def row(cells: Sequence[str], tag: str, style: str) -> str:
        parts = (
            f'<{tag} style="{_look(cell, column, tag)};{style}">{escape(cell)}</{tag}>'
            for cell, column in zip(cells, columns, strict=True)
        )
        return f"<tr>{''.join(parts)}</tr>"

    title = f'<div style="font-weight:600;margin:0.3em 0">{escape(table.title)}</div>' if table.title else ""
    headings = row([column.heading for column in columns], "th", f"{_CELL};border-bottom:{_RULE}")
    head = f"<thead>{headings}</thead>" if _has_headings(table) else ""
    body = "".join(row(cells, "td", _CELL) for cells in table.rows)
    grid = f'<table style="{_GRID}">{head}<tbody>{body}</tbody></table>'
    notes = "".join(f'<div style="opacity:0.75;margin:0.2em 0">{escape(note)}</div>' for note in table.notes)
    return f'<div style="margin-bottom:0.8em;overflow-x:auto">{title}{grid if columns else ""}{notes}</div>'
