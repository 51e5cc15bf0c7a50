"""A plan as plain data: what was asked, what was measured, and what was decided."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import jax

from remat.planner.emit.explain import Decision
from remat.planner.solver.steps import Layout
from remat.planner.trace.identity import Identity
from remat.planner.trace.program import Argnums, as_tuple
from remat.planner.verify.setting import Setting
from remat.targets.measuring import Measurement
from remat.targets.target import CompilerOption, CompilerOptions, parse_compiler_options


@dataclass(frozen=True)
class Options:
    argnums: tuple[int, ...]
    tile: bool
    offload: bool
    compiler_options: CompilerOptions
    tune: bool = False

    @classmethod
    def parse(
        cls,
        argnums: Argnums,
        tile: bool,
        offload: bool,
        compiler_options: Mapping[str, CompilerOption] | None,
        tune: bool = False,
    ) -> Options:
        options = parse_compiler_options(compiler_options)
        return cls(as_tuple(argnums), bool(tile), bool(offload), options, bool(tune))


@dataclass(frozen=True)
class Record:
    """The fields of a `Plan`, which documents the public ones."""

    # The request, from which the plan can be made again.
    identity: Identity
    budget_bytes: int
    options: Options
    setting: Setting

    # The hint, which is proved again before each use. None leaves the function as it is.
    layout: Layout | None

    # The figures of the function as it is.
    unplanned_bytes: int
    unplanned_is_estimate: bool
    unplanned_flops: int

    # The compiler's figures, which hold for a gradient that lowers to `digest`. None if a file lacks one.
    digest: str = ""
    peak_bytes: int = 0
    host_bytes: int | None = None
    collectives: tuple[tuple[str, int], ...] | None = None

    # The times of the candidates that `tune` ran, that of the hint first.
    tuned_seconds: tuple[float, ...] | None = None

    # The hint in words and estimates.
    extra_flops: int = 0
    estimated_extra_time: float | None = None
    rows: tuple[Decision, ...] = ()
    notes: tuple[str, ...] = ()

    # No file holds these: the digest for which `unplanned_bytes` holds, the devices of the example arguments,
    # and whether those were in a mesh.
    unplanned_digest: str = field(default="", compare=False)
    examples: tuple[jax.Device, ...] = field(default=(), compare=False)
    examples_show: bool = field(default=False, compare=False)

    def measured(self, found: Measurement) -> Record:
        """This plan, with all the figures that a compilation gives."""
        counts = None if found.refusal else found.collectives
        return replace(
            self,
            digest=found.digest,
            peak_bytes=found.temp_bytes,
            host_bytes=found.host_bytes,
            collectives=counts,
        )
