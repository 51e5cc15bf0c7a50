"""When each action of a step ran, as a Chrome trace."""

from __future__ import annotations

import contextlib
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

import jax
import numpy as np

from remat._files import write_atomically
from remat._types import PyTree
from remat.pipeline import hosts
from remat.pipeline.compile.steps import CompiledStep
from remat.pipeline.schedules import Action
from remat.pipeline.schedules.actions import KIND_NAMES

TracePath: TypeAlias = str | os.PathLike[str] | None


class Recorder:
    """Watches from one thread per mesh, so that the step itself waits no more than it would unrecorded.

    An action starts when it has been issued, its inputs have arrived, and the one before it has ended.
    """

    def __init__(self, step: CompiledStep, path: str | os.PathLike[str]) -> None:
        self._step, self._path = step, path
        self._watchers = {mesh: ThreadPoolExecutor(1, "remat-trace") for mesh in step.layout.meshes}
        self._rows = {action: row for row, action in enumerate(step.order)}
        self._microseconds = np.zeros((len(step.order), 2), np.int64)
        self._offset = time.time_ns() - time.perf_counter_ns()  # Hosts share only the wall clock.

    def watch(self, action: Action, awaited: PyTree, *, is_end: bool) -> None:
        """Note the action's start or its end, once `awaited` is ready."""
        self._watchers[self._step.layout.meshes[action.stage]].submit(self._note, action, is_end, awaited)

    def close(self) -> None:
        for watcher in self._watchers.values():
            watcher.shutdown()

    def save(self) -> None:
        """Write the actions of all processes. Each must make this call."""
        times = np.array(hosts.maximum(self._microseconds))
        layout = self._step.layout
        events = [
            {"ph": "M", "name": "thread_name", "pid": 0, "tid": rank, "args": {"name": f"rank {rank}"}}
            for rank in range(layout.schedule.ranks)
        ]
        events += [
            {
                "ph": "X",
                "name": str(action),
                "cat": KIND_NAMES[action.kind],
                "pid": 0,
                "tid": layout.schedule.rank_of(action.stage),
                "ts": start,
                "dur": end - start,
                "args": {**action._asdict(), "stage_name": layout.stages[action.stage].name},
            }
            for action, (start, end) in zip(self._step.order, (times - times.min()).tolist(), strict=True)
        ]
        write_atomically(self._path, json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))

    def _note(self, action: Action, is_end: bool, awaited: PyTree) -> None:
        with contextlib.suppress(Exception):  # The step reports its own failures.
            jax.block_until_ready(awaited)
        self._microseconds[self._rows[action], int(is_end)] = (time.perf_counter_ns() + self._offset) // 1000
