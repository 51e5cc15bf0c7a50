"""Which arrays a program's temporary memory consists of.

The compiler packs all temporaries into one allocation, and gives the offset of each. We follow its order of
instructions to the moment when the most bytes are live, and take those arrays. The packing is never perfect,
so we then add any that lie wholly in the gaps at other moments. No byte counts twice, and none is scaled:

    offset   0       4       8   10
    at 1     [ a    ][ b    ]           the fullest moment
    at 2     [ c]            [d]        a, b and d account for 9 bytes of 10

Where a compiler gives no offsets, the arrays are those of the fullest moment alone. Where it refused the
program, they are those of our own estimate.
"""

from __future__ import annotations

import bisect
import enum
import itertools
import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from remat._types import Shape
from remat.compat.hlo import Extent, Index, Instruction, Phase, Place, is_collective, phase_of, program_of
from remat.graph.partitions import partition_of
from remat.graph.peaks import live_at_peak
from remat.graph.sources import Source, modules_in, source_in, stack_of, traced_part

_CONTROL = ("while", "conditional", "call")
_VIEWS = ("bitcast", "reshape", "opt-barrier", "add-dependency")
_NO_ARRAY = (*_CONTROL, *_VIEWS, "parameter", "constant", "tuple", "get-tuple-element")
_COPIES = ("copy", "transpose")
_LARGE = 0.25  # of the peak
_MOST_NEIGHBOURS = 200  # to search for a source line


class Role(enum.Enum):
    """What an array is to its program."""

    GATHERED = "gathered"
    EXCHANGED = "exchanged"
    COPY = "copy"
    WORKSPACE = "workspace"
    STACKED = "stacked"
    CARRIED = "carried"
    KEPT = "kept"
    FORWARD = "forward"
    RECOMPUTED = "recomputed"
    GRADIENT = "gradient"


@dataclass(frozen=True)
class HeldArray:
    """One array on one device. `stack` has the frames that made it, innermost first.

    One that is not counted lies in bytes that others are counted for.
    """

    size_bytes: int
    dtype: str
    shape: Shape
    role: Role
    stack: Sequence[Source]
    is_estimate: bool = False
    is_counted: bool = True

    @property
    def type(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"

    @property
    def source(self) -> Source:
        return source_in(self.stack)

    @property
    def module(self) -> str:
        return modules_in(self.stack)


def compiled_arrays(compiled: jax.stages.Compiled | None) -> list[HeldArray]:
    """Arrays that take separate parts of a program's temporary memory. Empty if the compiler does not say.

    >>> x = jax.ShapeDtypeStruct((256, 256), "float32")
    >>> (array,) = compiled_arrays(jax.jit(lambda x: (x @ x)[:8] @ x).lower(x).compile())[:1]
    >>> array.shape, array.size_bytes
    ((256, 256), 262144)
    """
    outermost, extents = program_of(compiled) if compiled else ([], {})
    timeline = _Timeline(outermost)
    known = (place for place in extents if place[0] in timeline.starts and place[1] in place[0].arrays)
    lives = [timeline.life(place, extents[place]) for place in known] if extents else timeline.unplaced()
    moment = _fullest(lives)

    def preference(life: _Life) -> tuple[int, ...]:
        """A loop's array has several names. The best is that of the op that fills it."""
        is_live, size = life.start <= moment <= life.end, life.extent[2]
        is_a_name = life.place[0].opcode in ("parameter", *_CONTROL)
        return is_live, size, not is_a_name, life.is_carried, life.start

    ranked = sorted((life for life in lives if extents or preference(life)[0]), key=preference, reverse=True)
    counted = [_described(life, timeline) for life in _apart(ranked)]
    # A gathered array would set the peak once the others had shrunk, and no source line shows it.
    least = _LARGE * sum(each.size_bytes for each in counted)
    gathers = (life for life in lives if _behind(life.place[0], ()).opcode.startswith("all-gather"))
    others = (_described(life, timeline) for life in gathers if life.extent[2] >= least)
    return counted + [replace(each, is_counted=False) for each in others if each not in counted]


def estimated_arrays(traced: jax.stages.Traced, args: Sequence[jax.ShapeDtypeStruct]) -> list[HeldArray]:
    """The arrays that add up to the estimate of a program's peak. Their shapes are those of all devices."""

    def phase(*eqns: JaxprEqn) -> Phase:
        return phase_of("/".join(str(eqn.source_info.name_stack) for eqn in eqns))

    found = []
    for each in live_at_peak(traced.jaxpr, [partition_of(x.sharding, x.ndim) for x in args]):
        if each.size_bytes:
            role = _role(phase(*each.eqns), phase(*each.reader.callers, each.reader.eqn))
            dtype, shape, stack = str(each.aval.dtype), each.aval.shape, stack_of(each.eqns)
            found.append(HeldArray(each.size_bytes, dtype, shape, role, stack, is_estimate=True))
    return found


@dataclass(frozen=True)
class _Life:
    """`last` is where the array ends up, of the results of loops and calls."""

    place: Place
    extent: Extent
    start: int
    end: int
    is_carried: bool
    last: Place


class _Timeline:
    """A moment for each instruction. A loop or a call starts before those of its bodies, and ends after."""

    def __init__(self, outermost: Sequence[Instruction]) -> None:
        self.moments: list[Instruction] = []
        self.starts: dict[Instruction, int] = {}
        self._ends: dict[Instruction, int] = {}
        self._add(outermost)

    def _add(self, body: Iterable[Instruction]) -> None:
        for each in body:
            self.starts[each] = len(self.moments)
            if each.opcode in _CONTROL:
                self._add(itertools.chain(*each.bodies))
            self._ends[each] = len(self.moments)
            self.moments.append(each)

    def life(self, first: Place, extent: Extent) -> _Life:
        """From its making to its last reader, through every tuple, view and loop that passes it on."""
        start = end = self.starts[first[0]]
        places, seen, is_carried = [first], dict[Place, None](), False
        while places:
            at, index = place = places.pop()
            if place in seen:
                continue
            seen[place] = None
            end = max(end, self._ends[at])
            if at.caller and (at.caller.opcode != "while" or at is at.caller.roots[0]):
                places.append((at.caller, index))
                if at.caller.opcode == "while":
                    start, is_carried = min(start, self.starts[at.caller]), True
            for reader in at.readers:
                if reader.opcode == "get-tuple-element":
                    places += [(reader, index[1:])] * (index[:1] == (reader.element,))
                elif reader.opcode == "tuple":
                    places += [(reader, (n, *index)) for n, each in enumerate(reader.operands) if each is at]
                elif reader.opcode in (*_VIEWS, "while") or reader.opcode.endswith("-done"):
                    places.append((reader, () if reader.opcode.endswith("-done") else index))
                else:
                    end = max(end, self._ends[reader])
        shared = (place for place in seen if place[0].opcode in _CONTROL or place[0] is self.moments[-1])
        last = max(shared, key=lambda place: self._ends[place[0]], default=first)
        return _Life(first, extent, start, end, is_carried, last)

    def unplaced(self) -> list[_Life]:
        """The temporaries, each in an allocation of its own, but for those that a loop updates in place."""
        lives, numbers = [], dict[Place, int]()
        for at in self.moments:
            if at.opcode in _NO_ARRAY or at.opcode.endswith("-done"):
                continue
            for index, (dtype, shape) in at.arrays.items():
                life = self.life((at, index), (0, 0, 0))
                size = math.prod(shape) * jnp.dtype(dtype or "int8").itemsize
                is_operand = at.opcode in ("async-start", "all-gather-start") and index[:1] == (0,)
                if not is_operand and life.last[0] is not self.moments[-1]:
                    extent = numbers.setdefault(life.last, len(numbers)), 0, size
                    lives.append(replace(life, extent=extent, end=life.end - self._is_overwritten(life)))
        return lives

    def _is_overwritten(self, life: _Life) -> bool:
        """Whether its last reader writes a result of the same type over it, as most ops can."""
        (maker, index), reader = life.place, self.moments[life.end]
        opcode, own = _behind(reader, _VIEWS).opcode, {(): maker.arrays[index]}
        is_in_place = reader.opcode == "fusion" and opcode != "dot" and reader.arrays == own
        return reader is not maker and (is_in_place or opcode.startswith("all-reduce"))


def _fullest(lives: Sequence[_Life]) -> int:
    events = [(life.start, 1, life.extent) for life in lives]
    events += [(life.end + 1, -1, life.extent) for life in lives]
    names, live, best = Counter[Extent](), 0, (0, 0)
    for moment, change, extent in sorted(events):
        live += extent[2] * (bool(names[extent] + change) - bool(names[extent]))
        names[extent] += change
        best = max(best, (live, moment)) if change > 0 else best
    return best[1]


def _apart(lives: Iterable[_Life]) -> Iterator[_Life]:
    """Each that shares no byte with an earlier one."""
    edges: list[tuple[int, int]] = []  # the first and last byte of each, in order
    for life in lives:
        allocation, offset, size = life.extent
        first, last = (allocation, offset), (allocation, offset + size - 1)
        if size and (at := bisect.bisect_left(edges, first)) % 2 == 0 and at == bisect.bisect(edges, last):
            edges[at:at] = first, last
            yield life


def _described(life: _Life, timeline: _Timeline) -> HeldArray:
    whole, index = life.place
    dtype, shape = whole.arrays[index]
    made = _behind(whole, _VIEWS, index)
    content = _behind(made, (*_VIEWS, *_COPIES, "convert"))
    # A stack's own line is that of the loop. What it is a stack of says more.
    is_stack = life.is_carried and made.opcode == "dynamic-update-slice"
    starts = [made.operands[1], made] if is_stack else [made]
    # Zeros that a loop will fill are known by what fills them.
    starts += [_behind(root, (), life.last[1]) for root in life.last[0].roots[:1]]
    makers = (near for start in starts for near in _neighbours(start, lambda at: at.roots or at.operands))
    readers = _neighbours(whole, lambda at: [at.caller] if at.caller else at.readers)
    near = itertools.chain(makers, readers)
    stacks = ((each, traced_part(itertools.starmap(Source, each.frames()))) for each in near)
    named, stack = next((found for found in stacks if found[1]), (whole, []))
    phase = phase_of(named.name_stack)
    if is_collective(content.opcode):
        role = Role.GATHERED if content.opcode.startswith("all-gather") else Role.EXCHANGED
    elif is_stack or (life.is_carried and phase != "gradient"):
        role = Role.STACKED if is_stack else Role.CARRIED
    elif made.opcode == "custom-call" and index and dtype in ("int8", "uint8") and len(shape) == 1:
        role = Role.WORKSPACE
    elif made.opcode in _COPIES and content.opcode in ("parameter", "get-tuple-element", "constant"):
        role = Role.COPY
    else:
        role = _role(phase, phase_of(timeline.moments[life.end].name_stack))
    return HeldArray(life.extent[2], dtype, shape, role, stack)


def _role(maker: Phase, last_reader: Phase) -> Role:
    return Role.KEPT if maker == "forward" != last_reader else Role(maker)


def _behind(at: Instruction, opcodes: Sequence[str], index: Index = ()) -> Instruction:
    """What `at` comes from, through fusions and ops of those kinds."""
    while True:
        if at.opcode in ("fusion", "async-start") and at.roots:
            at = at.roots[0]
        elif at.opcode == "tuple" and index and index[0] < len(at.operands):
            at, index = at.operands[index[0]], index[1:]
        elif at.opcode in (*opcodes, "parameter", "async-done") and at.operands:
            at = at.operands[0]
        else:
            return at


def _neighbours(first: Instruction, step: Callable[[Instruction], list[Instruction]]) -> list[Instruction]:
    """`first` and what `step` leads to, the nearest first. What the compiler adds has no line of its own."""
    found, queue = {first: None}, deque([first])
    while queue and len(found) < _MOST_NEIGHBOURS:
        new = [each for each in step(queue.popleft()) if each not in found]
        found |= dict.fromkeys(new)
        queue += new
    return list(found)
