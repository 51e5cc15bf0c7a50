"""The decisions of a plan, as plain data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class Tiles:
    """Run the group of ops that starts at `offset` as `count` slices along its axis number `way`."""

    offset: int
    way: int
    count: int


@dataclass(frozen=True)
class Choice:
    """How a run of ops is evaluated. Ops are counted from its start, so repeated layers share a choice.

    Outside a region JAX keeps what it likes. Inside one, the backward pass replays all but `saved` and
    `offloaded`. `bodies` and `checkpoints` apply to a lone scan, cond, shard_map or call. A scan with
    `offloaded_inputs` keeps only those inputs of its body, on the host, and replays each trip. One
    `with_gradient` makes the gradient of the loss that it adds up in the same loop.
    """

    region: bool = False
    saved: tuple[int, ...] = ()
    offloaded: tuple[int, ...] = ()
    offloaded_inputs: tuple[int, ...] = ()
    tiles: tuple[Tiles, ...] = ()
    bodies: tuple[Steps, ...] = ()
    checkpoints: int | None = None
    with_gradient: bool = False


@dataclass(frozen=True)
class Span:
    start: int
    stop: int
    choice: Choice


@dataclass(frozen=True)
class Nest:
    """A region that keeps only its inputs. The backward pass runs its spans again, then goes through them."""

    spans: tuple[Span, ...]

    @property
    def start(self) -> int:
        return self.spans[0].start

    @property
    def stop(self) -> int:
        return self.spans[-1].stop


Steps: TypeAlias = tuple[Span | Nest, ...]


def spans_of(*steps: Span | Nest) -> tuple[Span, ...]:
    return tuple(span for step in steps for span in (step.spans if isinstance(step, Nest) else (step,)))


@dataclass(frozen=True)
class Layout:
    """The steps for a whole loss, which are a saved plan's hint.

    `fence` is that of its `graph.cpu.Workarounds`, and `tile` says whether its ops were put in order for
    tiling first. With `limit_bytes`, the steps are of the graph in nests under that limit.
    """

    steps: Steps
    fence: bool
    tile: bool = False
    limit_bytes: int | None = None
