"""A peak as a table: its arrays by source line, why each is held, and what to change.

Reasons are numbered notes, since many rows share one:

      Bytes  Share  Line         Arrays             Why
   8.00 MiB    49%  model.py:12  float32[4096,512]  gathered (1)
    1. The compiler gathers it from its shards...
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from remat._units import show_bytes
from remat.display.tables import Column, Table, shortened
from remat.targets.buffers import HeldArray, Role

_NEGLIGIBLE, _ALWAYS, _AT_MOST = 0.01, 0.85, 0.97  # of the peak
_FEW_ROWS = 8
_REASONS = {
    Role.GATHERED: "The compiler gathers it whole from its shards, because the op needs all of it. No plan "
    "removes that. Shard the op's other operand or its result along the same axis, or split the array.",
    Role.EXCHANGED: "The compiler exchanges it between devices. Change the shardings round this line.",
    Role.COPY: "The compiler copies an argument or a loop's array, often into another layout. Store it in "
    "the layout that this line reads, or shrink it.",
    Role.WORKSPACE: "It is the workspace of a library kernel, whose size the compiler chooses.",
    Role.STACKED: "A loop fills it with one slice on each trip: its results, or the checkpoints from which "
    "its trips are recomputed. Use fewer trips or a smaller carry, or reduce the results inside the loop.",
    Role.CARRIED: "A loop carries it through every trip, as a state or a running sum, so it cannot be "
    "recomputed. Shrink or shard it.",
    Role.KEPT: "It is kept for the backward pass. Recomputing it would hold its inputs instead, or all "
    "that lies between them.",
    Role.FORWARD: "The forward pass works on it, so recomputation does not help.",
    Role.RECOMPUTED: "It is recomputed already, and the backward pass is working on it.",
    Role.GRADIENT: "The backward pass works on it, so recomputation does not help.",
}


def breakdown(
    arrays: Sequence[HeldArray], peak_bytes: int, why: Callable[[HeldArray], str] = lambda array: ""
) -> Table:
    """The largest of `arrays`, which are part of a peak. `why` may add to the reason of an array's role."""
    groups: dict[tuple[str, ...], list[HeldArray]] = {}
    for each in (array for array in arrays if array.is_counted):
        groups.setdefault((each.type, str(each.source), each.role.value, each.module), []).append(each)
    rows: list[list[str]] = []
    reasons: dict[str, int] = {}
    shown, known = 0, sum(map(_total, groups.values()))
    for (array, line, role, module), same in sorted(groups.items(), key=lambda group: -_total(group[1])):
        enough = _AT_MOST if len(rows) < _FEW_ROWS else _ALWAYS
        if shown >= enough * max(peak_bytes, known) or known - shown < _NEGLIGIBLE * peak_bytes:
            break
        shown += (size := _total(same))
        own = filter(None, (_REASONS[same[0].role], why(same[0])))
        numbers = ",".join(str(reasons.setdefault(reason, len(reasons) + 1)) for reason in own)
        array = f"{len(same)} x {array}" if same[1:] else array
        why_held, code = f"{role} ({numbers})", shortened(same[0].source.code)
        rows.append([show_bytes(size), f"{size / peak_bytes:.0%}", line, array, why_held, module, code])
    notes = [f"{number}. {reason}" for reason, number in reasons.items()]
    if other := max((a for a in arrays if not a.is_counted), key=lambda a: a.size_bytes, default=None):
        moment = f"At another moment, {show_bytes(other.size_bytes)} of it is a gathered {other.type}"
        notes.append(f"{moment}, for {other.source}. {_REASONS[other.role]}")
    title = f"These arrays account for {show_bytes(shown)} per device, {shown / peak_bytes:.0%} of that:"
    if round(shown / peak_bytes, 2) > 1:
        notes.append("They exceed it, since the compiler lets some borrow the memory of the results.")
    if any(each.is_estimate for each in arrays):
        title = f"These figures are estimates, and lack the compiler's own buffers. {title}"
    columns: list[str | Column] = [Column("Bytes", "right"), Column("Share", "right"), "Line", "Arrays"]
    columns += ["Why", "Module", Column("Code", is_code=True)]
    return Table(title if rows else "", columns, rows, notes).without_empty_columns()


def _total(arrays: Sequence[HeldArray]) -> int:
    return sum(each.size_bytes for each in arrays)
