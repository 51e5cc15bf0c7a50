"""Remedies that held before, in this process or in a `cache_dir`.

They are only ever a first guess. Layouts are proved again, and the program that will run is measured, so a
stale or damaged hint costs time and nothing else.
"""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path

import jax

from remat._files import write_atomically
from remat._latest import Latest
from remat.graph.digests import outline, type_text
from remat.graph.sources import warn
from remat.placement.hosts import several
from remat.planner.search.nearby import Nearby
from remat.planner.storage import files
from remat.steps.whole import Limits, Remedies, WholeStep


@dataclass
class Hints:
    folder: Path | None
    nearby: Nearby = field(default_factory=Nearby)
    _known: Latest[str, Remedies] = field(default_factory=Latest)

    def recall(self, step: WholeStep, limits: Limits) -> Remedies | None:
        name = _name(step, limits)
        # Every process must compile the same programs, whatever its folder holds.
        found = self._known.get(name) or (self.folder and not several() and _load(self.folder / name)) or None
        applies = found and set(dict(found.layouts)) <= set(step.losses)
        return (
            found
            if found and applies and set(step.as_it_is.on_host) <= set(found.on_host) <= set(step.successors)
            else None
        )

    def note(self, step: WholeStep, limits: Limits, remedies: Remedies) -> None:
        self._known.note(name := _name(step, limits), remedies)
        if self.folder is not None and remedies != step.as_it_is:
            try:
                _save(step, remedies, self.folder / name)
            except OSError as error:
                warn(f"The plan could not be saved in cache_dir ({error}), so the next run will plan again.")


def _name(step: WholeStep, limits: Limits) -> str:
    """It leaves out which memory the arguments are in, since the first call moves some."""
    ops = [outline(step.graph, op) for op in step.graph.ops if op.name != "device_put"]
    arguments = list(map(type_text, step.structs)), step.splits, step.donated
    request = jax.__version__, step.target.kind, limits, arguments, ops
    return hashlib.sha256(repr(request).encode()).hexdigest()[:32]


def _save(step: WholeStep, remedies: Remedies, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for number, (key, layout) in enumerate(remedies.layouts):
        files.save(step.losses[key].record(layout), folder / f"loss-{number}.json")
    document = [[key for key, _ in remedies.layouts], remedies.on_host, remedies.largest_value_bytes]
    write_atomically(folder / "step.json", json.dumps(document))


def _load(folder: Path) -> Remedies | None:
    try:
        keys, on_host, limit = json.loads((folder / "step.json").read_bytes())
        records = {str(key): files.load(folder / f"loss-{number}.json") for number, key in enumerate(keys)}
        layouts = tuple((key, record.layout) for key, record in records.items() if record.layout)
        return Remedies(layouts, tuple(map(int, on_host)), None if limit is None else max(1, int(limit)))
    except (OSError, ValueError, TypeError, OverflowError, RecursionError):  # absent or damaged
        return None
