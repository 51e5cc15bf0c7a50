"""A `cache_dir`: one file for each request, named by its hash."""

from __future__ import annotations

import hashlib
from pathlib import Path

from remat._units import Share
from remat.graph.sources import warn
from remat.planner.storage import files, schema
from remat.planner.storage.records import Options, Record
from remat.planner.trace.identity import Identity
from remat.planner.verify.measuring import GradientStep
from remat.planner.verify.setting import Setting


def path_for(folder: Path, step: GradientStep, budget: int | Share, whole: str, options: Options) -> Path:
    """`whole` is a digest of what a share is a share of."""
    request = schema.VERSION, Identity.of(step.program).digest, Setting.of(step), budget, whole, options
    return folder / f"{hashlib.sha256(repr(request).encode()).hexdigest()[:32]}.json"


def load(path: Path) -> Record | None:
    try:
        return files.load(path)
    except (OSError, ValueError):  # absent or damaged, and about to be replaced
        return None


def save(record: Record, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        files.save(record, path)
    except OSError as error:
        warn(f"The plan could not be saved in cache_dir ({error}), so the next run will plan again.")
