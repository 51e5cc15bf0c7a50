"""A compiled program as XLA describes it: its instructions in order, and where their results lie in memory.

JAX hands both over only as serialized messages of XLA's hlo.proto, so the numbers here are that file's field
numbers. The CUDA compiler gives no offsets for a device that is not present.

All of it holds on jax 0.10 to 0.12. It goes when JAX can list a compiled program's buffers.
"""

from __future__ import annotations

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import jax

from remat._types import Shape

Phase: TypeAlias = Literal["forward", "recomputed", "gradient"]
Index: TypeAlias = tuple[int, ...]
Place: TypeAlias = tuple["Instruction", Index]  # a result, or a part of a tuple
Extent: TypeAlias = tuple[int, int, int]  # the number of an allocation, an offset in it, and a size

_NAMES = "- bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 - - complex64"
_DTYPES = dict(enumerate([*_NAMES.split(), "bfloat16", "-", "complex128"]))  # "-" is no array
_HOST_MEMORY = 5
_NOT_TEMPORARY = (3, 5, 7, 12)  # an allocation's flags: thread-local, argument, result, constant
_COLLECTIVE = "all-gather|all-reduce|all-to-all|collective-permute|collective-broadcast|reduce-scatter"
_COMPUTATION = re.compile(r"^(?:ENTRY )?%(\S+) .*\{\n((?:  .*\n)*)", re.MULTILINE)
_CALLED = re.compile(r"(?:calls|body|condition|to_apply|_computations?)=\{?(%[^\s,}]+(?:, %[^\s,}]+)*)")


class _Message:
    """The fields of a serialized protocol buffer, by number."""

    def __init__(self, data: bytes) -> None:
        self._fields: defaultdict[int, list[bytes]] = defaultdict(list)
        at = 0
        while at < len(data):
            key, start = _varint(data, at)
            if key & 7 == 2:
                length, start = _varint(data, start)
                at = start + length
            else:
                at = start + {1: 8, 5: 4}[key & 7] if key & 7 else _varint(data, start)[1]
            self._fields[key >> 3].append(data[start:at])

    def numbers(self, key: int) -> list[int]:
        data, found, at = b"".join(self._fields[key]), [], 0
        while at < len(data):
            number, at = _varint(data, at)
            found.append(number)
        return found

    def number(self, key: int) -> int:
        return sum(self.numbers(key))

    def texts(self, key: int) -> list[str]:
        return [data.decode(errors="replace") for data in self._fields[key]]

    def parts(self, key: int) -> list[_Message]:
        return list(map(_Message, self._fields[key]))

    def part(self, key: int) -> _Message:
        return _Message(b"".join(self._fields[key]))


def _varint(data: bytes, at: int) -> tuple[int, int]:
    number = shift = 0
    while data[at] > 127:
        number, shift, at = number | (data[at] & 127) << shift, shift + 7, at + 1
    return number | data[at] << shift, at + 1


@dataclass(eq=False)
class Instruction:
    """`bodies` hold the instructions that it calls, each list in the order in which they run.

    A body's root has the `caller`. A fused parameter has the fusion's operand as its own.
    """

    _message: _Message
    _stacks: list[tuple[tuple[str, int, str], int]]
    operands: list[Instruction] = field(default_factory=list)
    readers: list[Instruction] = field(default_factory=list)
    bodies: list[list[Instruction]] = field(default_factory=list)
    roots: list[Instruction] = field(default_factory=list)
    caller: Instruction | None = None

    @functools.cached_property
    def opcode(self) -> str:
        return "".join(self._message.texts(2))

    @property
    def element(self) -> int:
        """Which one a get-tuple-element takes."""
        return self._message.number(13)

    @property
    def name_stack(self) -> str:
        return "".join(self._message.part(7).texts(2))

    def frames(self) -> Iterator[tuple[str, int, str]]:
        """The file, line and qualified name of each frame behind it, innermost first, but for JAX's own."""
        number = self._message.part(7).number(15)
        while 0 < number <= len(self._stacks):
            frame, number = self._stacks[number - 1]
            yield frame

    @functools.cached_property
    def arrays(self) -> dict[Index, tuple[str, Shape]]:
        """The dtype and shape of each result on the device. A rare dtype has no name."""

        def leaves(shape: _Message, index: Index) -> Iterator[tuple[Index, tuple[str, Shape]]]:
            for number, part in enumerate(shape.parts(4)):
                yield from leaves(part, (*index, number))
            if (dtype := _DTYPES.get(shape.number(2), "")) != "-" and shape.part(5).number(8) != _HOST_MEMORY:
                yield index, (dtype, tuple(shape.numbers(3)))

        return dict(leaves(self._message.part(3), ()))


def program_of(compiled: jax.stages.Compiled) -> tuple[list[Instruction], dict[Place, Extent]]:
    """The outermost instructions, and each temporary's extent. Either is empty if the compiler hides it."""
    try:
        modules = executable.hlo_modules() if (executable := compiled.runtime_executable()) else []
        outermost, by_id = _instructions(_Message(modules[0].as_serialized_hlo_module_proto()))
    except (jax.errors.JaxRuntimeError, LookupError):  # a plugin need not give its module whole
        return [], {}
    buffers = _Message(getattr(compiled.memory_analysis(), "serialized_buffer_assignment_proto", b""))
    makers = {value.number(1): value.part(3) for value in buffers.parts(1)}
    extents = {}
    for number, allocation in enumerate(buffers.parts(3)):
        for each in () if any(map(allocation.number, _NOT_TEMPORARY)) else allocation.parts(9):
            if (at := makers.get(each.number(1))) and (maker := by_id.get(at.number(4))):
                extents[maker, tuple(at.numbers(3))] = number, each.number(2), each.number(3)
    return outermost, extents


def _instructions(module: _Message) -> tuple[list[Instruction], dict[int, Instruction]]:
    index = module.part(17)
    files, names = index.texts(1), index.texts(2)
    places = [(files[at.number(1) - 1], at.number(3), names[at.number(2) - 1]) for at in index.parts(3)]
    stacks = [(places[frame.number(1) - 1], frame.number(2)) for frame in index.parts(4)]
    orders = {entry.number(1): entry.part(2).numbers(1) for entry in module.part(7).parts(1)}
    by_id: dict[int, Instruction] = {}
    bodies: dict[int, tuple[list[Instruction], Instruction]] = {}
    for computation in module.parts(3):  # each comes after those that it calls
        own = {message.number(35): Instruction(message, stacks) for message in computation.parts(2)}
        by_id |= own
        for each in own.values():
            each.operands = [own[n] for n in each._message.numbers(36)]
            for operand in each.operands:
                operand.readers.append(each)
            for body, root in map(bodies.__getitem__, each._message.numbers(38)):
                each.bodies.append(body)
                each.roots.append(root)
                root.caller = each
                for inner in body if each.opcode == "fusion" else ():
                    if inner.opcode == "parameter":
                        inner.operands = [each.operands[inner._message.number(9)]]
        order = orders.get(number := computation.number(5), own)
        bodies[number] = [own[n] for n in order], own[computation.number(6)]
    return bodies[module.number(6)][0], by_id


def phase_of(name_stack: str) -> Phase:
    """The pass that an op belongs to, by the innermost mark that differentiation left on its name."""
    marks = re.findall(r"transpose\(|rematted_computation", name_stack)
    return "forward" if not marks else "gradient" if marks[-1] == "transpose(" else "recomputed"


def is_collective(opcode: str) -> bool:
    return bool(re.match(_COLLECTIVE, opcode))


def collectives(compiled: jax.stages.Compiled) -> Counter[str]:
    """How often each kind runs. A loop counts for each trip, or once if their number is unknown."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    name = ""
    for name, body in _COMPUTATION.findall(compiled.as_text() or ""):  # each after those that it calls
        for line in body.splitlines():
            counts[name].update(re.findall(rf" ({_COLLECTIVE})(?:-start)?\(", line)[:1])
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
            for called in re.findall(r"%([^\s,]+)", " ".join(_CALLED.findall(line))):
                for kind, count in counts[called].items():
                    counts[name][kind] += count * (int(trips[1]) if trips else 1)
    return counts[name]
