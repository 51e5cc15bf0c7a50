"""When each action of a step ran, as a Chrome trace."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from remat._files import write_atomically
from remat.pipeline import hosts
from remat.pipeline.compile.steps import CompiledStep
from remat.pipeline.schedules import Action

_CATEGORIES = {"F": "forward", "B": "backward", "I": "input gradient", "W": "weight gradient"}


class Recorder:
    """Watches from one thread per mesh, so that the step itself waits no more than it would unrecorded.

    An action starts when it has been issued, its inputs have arrived, and the one before it has ended.
    """

    def __init__(self, step: CompiledStep) -> None:
        self._step = step
        self._watchers = {mesh: ThreadPoolExecutor(1, "remat-trace") for mesh in step.layout.meshes}
        self._rows = {action: row for row, action in enumerate(step.order)}
        self._microseconds = np.zeros((len(step.order), 2), np.int64)
        self._offset = time.time_ns() - time.perf_counter_ns()  # Hosts share only the wall clock.

    def begin(self, action: Action, inputs: Any) -> None:
        self._watchers[self._step.layout.meshes[action.stage]].submit(self._note, action, 0, inputs)

    def end(self, action: Action, done: Any) -> None:
        self._watchers[self._step.layout.meshes[action.stage]].submit(self._note, action, 1, done)

    def close(self) -> None:
        for watcher in self._watchers.values():
            watcher.shutdown()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the actions of all processes. Each must make this call."""
        times = np.array(hosts.maximum(self._microseconds))
        ranks = range(self._step.layout.schedule.ranks)
        events = [
            {"ph": "M", "name": "thread_name", "pid": 0, "tid": rank, "args": {"name": f"rank {rank}"}}
            for rank in ranks
        ]
        events += map(self._event, self._step.order, (times - times.min()).tolist())
        write_atomically(path, json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))

    def _note(self, action: Action, column: int, awaited: Any) -> None:
        with contextlib.suppress(Exception):  # The step reports its own failures.
            jax.block_until_ready(awaited)
        self._microseconds[self._rows[action], column] = (time.perf_counter_ns() + self._offset) // 1000

    def _event(self, action: Action, span: Sequence[int]) -> dict[str, Any]:
        layout = self._step.layout
        return {
            "ph": "X",
            "name": str(action),
            "cat": _CATEGORIES[action.kind],
            "pid": 0,
            "tid": layout.schedule.rank_of(action.stage),
            "ts": span[0],
            "dur": span[1] - span[0],
            "args": {**action._asdict(), "stage_name": layout.stages[action.stage].name},
        }
