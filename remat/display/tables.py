"""Tables of plain strings, as text and as HTML. Whatever a string holds, it stays text.

Text fits 80 columns and loses nothing. Columns that do not fit move below their row, the last first, and
text before figures:

>>> row = ["12 MiB", "model.py:31", "logits = jnp.einsum('btd,vd->btv', hidden, params['embedding'])"]
>>> print(to_text(Table("Kept", [Column("Size", "right"), "Line", "Code"], [row])))
Kept
  Size  Line
------  -----------
12 MiB  model.py:31
    Code: logits = jnp.einsum('btd,vd->btv', hidden, params['embedding'])
"""

from __future__ import annotations

import html
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, Literal

# Greys with transparency and inherited text colours read well on light and dark pages alike.
_RULE = "1px solid rgba(128,128,128,0.5)"
_CELL = "padding:0.15em 0.7em;font-variant-numeric:tabular-nums;vertical-align:baseline"
_GRID = "border-collapse:collapse;margin:0;color:inherit;font:inherit"
_WIDTH = 80
_GLUE = "\U0010fffd"  # stands in for a space at which no line may break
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

    def without_empty_columns(self) -> Table:
        filled = [any(cells) for cells in zip(*self.rows, strict=True)]
        rows = [list(compress(row, filled)) for row in self.rows]
        return Table(self.title, list(compress(self.columns, filled)), rows, self.notes)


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


def _lines(table: Table) -> list[str]:
    from rich.cells import cell_len

    columns = _columns(table)
    headings = [printable(column.heading) for column in columns]
    rows = [[*map(printable, row)] for row in table.rows]
    widths = [max(map(cell_len, cells)) for cells in zip(headings, *rows, strict=True)]
    kept = list(range(len(columns)))
    while len(kept) > 1 and sum(widths[i] + 2 for i in kept) - 2 > _WIDTH:
        kept.remove(max(kept[1:], key=lambda i: (columns[i].align == "left", i)))

    def aligned(cells: Sequence[str]) -> str:
        spaces = ((i, " " * (widths[i] - cell_len(cells[i]))) for i in kept)
        return "  ".join(s + cells[i] if columns[i].align == "right" else cells[i] + s for i, s in spaces)

    lines = _wrapped(printable(table.title))
    if any(headings):
        lines += [*_wrapped(aligned(headings)), aligned(["-" * width for width in widths])[:_WIDTH]]
    for row in rows:
        lines += _wrapped(aligned(row))
        for i, (heading, cell) in enumerate(zip(headings, row, strict=True)):
            if cell and i not in kept:
                lines += _wrapped(f"{heading}: {cell}" if heading else cell, indent=4)
    return lines + [line for note in table.notes for line in _wrapped(printable(note))]


def _wrapped(text: str, indent: int = 0) -> list[str]:
    """Lines that fit, broken between words, but not between a figure and its unit."""
    from rich.console import Console
    from rich.text import Text

    lines = Text(re.sub(r"(?<=\d) (?=\w)", _GLUE, text.rstrip())).wrap(Console(), _WIDTH - indent)
    return [" " * indent + line.plain.replace(_GLUE, " ").rstrip() for line in lines if line]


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
    head = f"<thead>{headings}</thead>" if any(column.heading for column in columns) else ""
    body = "".join(row(cells, "td", _CELL) for cells in table.rows)
    grid = f'<table style="{_GRID}">{head}<tbody>{body}</tbody></table>'
    notes = "".join(f'<div style="opacity:0.75;margin:0.2em 0">{escape(note)}</div>' for note in table.notes)
    return f'<div style="margin-bottom:0.8em;overflow-x:auto">{title}{grid if columns else ""}{notes}</div>'
