"""torch.distributed.pipelining's CSV tables, also as spreadsheets and people save them.

No action contains a separator, so the reader looks for the actions and need not guess a dialect.
"""

from __future__ import annotations

import json
import os
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass

from remat.pipeline.schedules.actions import Action, ActionRows
from remat.pipeline.schedules.arguments import MAX_PAIRS

MAX_FILE_BYTES = 16 * 2**20  # holds the largest schedule allowed
_MAX_TITLE_ROWS = 100

_FLAGS = re.ASCII | re.IGNORECASE
_LINE = re.compile(r"[^\s,;|\"'].*")
_TOKEN = re.compile(r"\([^()]{0,80}\) ?[^\s,;|\"']*|[^\s,;|\"']+")
_ACTION = re.compile(r"(\d+)([FBIW])(\d+)", _FLAGS)
# A spreadsheet that splits cells at semicolons cuts a fused cell in two, and may save another separator.
_FUSED = re.compile(r"\( *(\d+F\d+)[\s,;|\"']+(\d+[BI]\d+) *\) ?OVERLAP_F_B", _FLAGS)
# Transfers and sharding steps follow from the order of the computations, so they are checked and dropped.
_IMPLIED = re.compile(
    r"(\d+)(?:(?:(?:WAIT_)?SEND|RECV)_[FB](\d+)|UNSHARD|RESHARD|(?:WAIT_)?REDUCE_GRAD)", _FLAGS
)
_IDLE = re.compile(r"[-.\u2013\u2014]+|none|null|nan|n/?a|idle", _FLAGS)
_RANK_LABEL = re.compile(r"(?:(?:rank|device|gpu)[ _]?)?(\d{1,9}):?(?=[\s,;|\"']|$)", _FLAGS)
_MISTYPED = re.compile(r"(?!1F1B)\d+[a-z]\d", _FLAGS)
_INVISIBLE = re.compile("[\ufeff\u200b-\u200f\u2060\x1a]")


def to_csv(rows: ActionRows) -> str:
    return "".join(",".join(map(str, row)) + "\r\n" for row in rows)


def read_text(path: str | os.PathLike[str]) -> str:
    with open(os.fspath(path), "rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"The file is too large: a schedule may have at most {MAX_FILE_BYTES >> 20} MiB.")
    # Actions are ASCII, so an unknown code page can only garble a title.
    text = data.decode(json.detect_encoding(data), errors="replace")
    if "\0" in text:
        raise ValueError(
            "The file is not plain text: it may be a workbook or an archive. Save it as CSV in UTF-8."
        )
    return text


def parse(text: str) -> tuple[tuple[Action, ...], ...]:
    """One row of actions for each line that has any. Titles, comments and empty rows are skipped."""
    rows: list[tuple[Action, ...]] = []
    skipped = 0
    for line in _lines(text):
        if line.is_comment or (not rows and line.is_title):
            if (skipped := skipped + 1) > _MAX_TITLE_ROWS + len(rows):
                raise line.error(0, "is one of too many rows with no actions, so this is not a schedule")
        elif row := _row(line, rank=len(rows)):
            rows.append(row)
    if not rows:
        raise ValueError(
            "The table has no actions in row 1, column 1 or anywhere after it. "
            "It should have one row per rank, such as 0F0,0F1,0B0,0B1."
        )
    return tuple(rows)


@dataclass(frozen=True)
class _Line:
    """A line from its first non-empty cell on, and where that lies in the whole table."""

    table: str
    offset: int
    text: str

    @property
    def is_comment(self) -> bool:
        return self.text.startswith(("#", "```"))

    @property
    def is_title(self) -> bool:
        tokens = _TOKEN.findall(self.text[:10_000])
        is_cell = (form.fullmatch(token) for token in tokens for form in (_ACTION, _FUSED, _IMPLIED))
        return not _MISTYPED.match(self.text) and not any(is_cell)

    def error(self, position: int, problem: str) -> ValueError:
        """Rows and columns count from 1, as in a spreadsheet."""
        end = self.offset + position
        before = re.sub(r"\([^()]*\)", "()", self.table[self.table.rfind("\n", 0, end) + 1 : end])
        separators = max(map(before.count, ",;\t|")) or len(_TOKEN.findall(before))
        row = self.table.count("\n", 0, end) + 1
        cell = _TOKEN.findall(self.text[position : position + 40])[0]
        return ValueError(f"In row {row}, column {separators + 1}, {cell!r} {problem}.")


def _lines(text: str) -> Iterator[_Line]:
    table = _INVISIBLE.sub("", unicodedata.normalize("NFKC", text)).replace("\r\n", "\n").replace("\r", "\n")
    return (_Line(table, match.start(), match[0]) for match in _LINE.finditer(table))


def _row(line: _Line, rank: int) -> tuple[Action, ...]:
    label = _RANK_LABEL.match(line.text)
    if label and int(label[1]) != rank:
        raise line.error(0, f"is neither an action nor the label of rank {rank}, whose row this is")
    row: dict[Action, None] = {}
    for token in _TOKEN.finditer(line.text, label.end() if label else 0):
        try:
            actions = _cell(token[0])
        except ValueError as error:
            raise line.error(token.start(), str(error)) from None
        for action in actions:
            if action in row:
                raise line.error(token.start(), f"is repeated: rank {rank} already runs {action}")
            row[action] = None
    return tuple(row)


def _cell(text: str) -> tuple[Action, ...]:
    if match := _ACTION.fullmatch(text):
        stage, microbatch = _indices(match[1], match[3])
        return (Action(stage, match[2].upper(), microbatch),)
    if match := _FUSED.fullmatch(text):
        return (*_cell(match[1]), *_cell(match[2]))
    if match := _IMPLIED.fullmatch(text):
        _indices(match[1], match[2] or "0")
    elif not _IDLE.fullmatch(text):
        raise ValueError("is not an action. Write a stage, one of F, B, I and W, and a microbatch, as in 0F1")
    return ()


def _indices(stage: str, microbatch: str) -> tuple[int, int]:
    if len(stage) + len(microbatch) > 40 or (int(stage) + 1) * (int(microbatch) + 1) > MAX_PAIRS:
        raise ValueError(f"has too large an index: stages times microbatches may be at most {MAX_PAIRS:,}")
    return int(stage), int(microbatch)
