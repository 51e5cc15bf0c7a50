"""How much each device holds during a step, from its compiled programs and the order of the actions.

The compiler measures one program at a time, so we replay the schedule with its figures. If a forward pass
works in 5 bytes and keeps 3, and a backward pass works in 4:

    action     F0   F1   B0   F2   B1   B2
    before      0    3    6    3    6    3
    during      5    8   10    8   10    7      the peak is 10
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import jax
from jax.sharding import Mesh

from remat._types import PyTree
from remat._units import show_bytes, show_flops
from remat.display.tables import Column, Displayed, Table
from remat.graph.ir import Value
from remat.pipeline.compile.executables import JointProgram, is_parked
from remat.pipeline.compile.stages import CompiledStage
from remat.pipeline.schedules import Action
from remat.pipeline.schedules.pairs import Turn
from remat.targets.measuring import device_bytes


@dataclass(frozen=True)
class Footprint:
    """One stage's bytes per device, by kind of action where it matters.

    Attributes:
        prepared: What it holds for the whole step, such as casts of its weights.
        received: What a microbatch's action is sent, and holds until it runs.
        working: What the action adds while it runs: its results, and the compiler's temporaries.
        held: What is kept of the microbatch after the action.
    """

    prepared: int
    received: Mapping[str, int]
    working: Mapping[str, int]
    held: Mapping[str, int]

    @classmethod
    def of(cls, stage: CompiledStage) -> Footprint:
        def size(values: Iterable[Value], kind: str = "F") -> int:
            shapes = jax.tree.leaves([stage.types[value] for value in values])
            return bytes_per_device([shape for shape in shapes if kind != "I" or not is_parked(shape)])

        shared = {*stage.passes.fixed, *stage.prepare.writes}
        seeds = 0 if stage.job.is_last else bytes_per_device(stage.seed_shapes)
        sent = dict.fromkeys("BI", bytes_per_device(stage.input_gradient_shapes))
        held = {"F": size(stage.passes.kept)}
        if "W" in stage.actions:
            held["I"] = size((value for value in stage.actions["W"].reads if value not in shared), "I")
        return cls(
            prepared=size(stage.prepare.writes),
            received=Counter(F=bytes_per_device(stage.job.x.shapes), B=seeds, I=seeds),
            working={
                k: e.measurement.temp_bytes + size(e.writes, k) + sent.get(k, 0)
                for k, e in stage.actions.items()
            },
            held=Counter(held),
        )


def bytes_per_device(shapes: PyTree) -> int:
    return sum(map(device_bytes, jax.tree.leaves(shapes)))


def peak_bytes(
    mesh: Mesh,
    order: Sequence[Action],
    stages: Sequence[Sequence[CompiledStage]],
    footprints: Mapping[CompiledStage, Footprint],
    joints: Mapping[Turn, JointProgram],
) -> int:
    """The most that a device of `mesh` holds beside parameters, gradients and the batch.

    `stages[microbatch][stage]` runs each action, and `footprints` has those of them that are on `mesh`.
    """
    live = peak = sum(footprint.prepared for footprint in footprints.values())
    pairs = {turn[0]: (turn, joint) for turn, joint in joints.items()}
    for action in order:
        index, kind, microbatch = action
        chain = stages[microbatch]
        if chain[index].job.mesh == mesh:
            if action in pairs:  # Both actions' results, with their joint temporaries in place of their own.
                turn, joint = pairs[action]
                both = sum(footprints[stages[m][s]].working[k] for s, k, m in turn)
                apart = sum(part.measurement.temp_bytes for part in joint.parts)
                peak = max(peak, live + both - apart + joint.measurement.temp_bytes)
            own = footprints[chain[index]]
            peak = max(peak, live + own.working[kind])
            live += own.held[kind] - own.held[_BEFORE[kind]] - own.received[kind]
        receiver = index + _DIRECTION[kind]
        if receiver != index and 0 <= receiver < len(chain) and chain[receiver].job.mesh == mesh:
            live += footprints[chain[receiver]].received[kind]
            peak = max(peak, live)
    return peak


_BEFORE = {"F": "", "B": "F", "I": "F", "W": "I"}
_DIRECTION = {"F": 1, "B": -1, "I": -1, "W": 0}


def most_held(order: Sequence[Action], stage: int) -> int:
    """How many microbatches a stage holds at once."""
    return most_held_bytes(order, stage, {"F": 1, "I": 1})


def most_held_bytes(order: Sequence[Action], stage: int, held: Mapping[str, int]) -> int:
    """The most that a stage holds between actions, if it keeps `held[kind]` of a microbatch after each."""
    changes = (held.get(kind, 0) - held.get(_BEFORE[kind], 0) for index, kind, _ in order if index == stage)
    return max(itertools.accumulate(changes, initial=0))


@dataclass(frozen=True, repr=False)
class PipelinePlan(Displayed):
    """What each stage holds and recomputes. Each field has one entry per stage.

    Attributes:
        microbatches_held: The most that the stage holds at once.
        kept_bytes: What it keeps of each, per device.
        extra_flops: What the budget makes it recompute for each.
        spans: How it gets from one half of a split backward pass to the other: "keep", "offload",
            "recompute" or "early". Empty if it has no such pass.
        peak_bytes: The most that its device holds, other stages there included. This is what a budget bounds.
        peak_is_estimate: Whether a program there does not fit the device, so that it could not be measured.
        optimizer_bytes: The state there of the pipeline's latest optimizer, if it has one.
        total_bytes: The most that its device holds in all, which is what `memory=` bounds.
    """

    microbatches_held: tuple[int, ...]
    kept_bytes: tuple[int, ...]
    extra_flops: tuple[int, ...]
    spans: tuple[str, ...]
    peak_bytes: tuple[int, ...]
    peak_is_estimate: tuple[bool, ...]
    optimizer_bytes: tuple[int, ...]
    total_bytes: tuple[int, ...]

    def tables(self) -> list[Table]:
        headings = (
            "Stage",
            "Microbatches held",
            "Kept of each",
            "Recomputed for each",
            "Device's peak",
            "Total",
        )
        rows = [
            [
                str(index),
                str(held),
                show_bytes(self.kept_bytes[index]),
                show_flops(self.extra_flops[index]),
                *self._peaks(index),
            ]
            for index, held in enumerate(self.microbatches_held)
        ]
        titles = [Column(heading, "right") for heading in headings]
        return [Table("Pipeline memory", titles, rows, [self._total_note(), *self._span_notes()])]

    def _peaks(self, stage: int) -> list[str]:
        sizes = self.peak_bytes[stage], self.total_bytes[stage]
        return [show_bytes(size, estimated=self.peak_is_estimate[stage]) for size in sizes]

    def _total_note(self) -> str:
        rest = (
            "gradients, the batch and the optimizer"
            if any(self.optimizer_bytes)
            else "gradients and the batch"
        )
        return f"The peak is activations and working memory. The total adds parameters, {rest}."

    def _span_notes(self) -> list[str]:
        texts = {
            "offload": "What the weight half reads waits on the host",
            "recompute": "The weight half repeats the input half",
            "early": "The input half does both",
        }
        stages = {span: [str(index) for index, own in enumerate(self.spans) if own == span] for span in texts}
        return [
            f"{texts[span]}, to save memory, in stage {', '.join(own)}."
            for span, own in stages.items()
            if own
        ]
