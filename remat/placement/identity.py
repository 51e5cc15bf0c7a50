"""The identity of a lowered program, apart from what makes no difference to the compiler.

On a 2x2 mesh, `psum(x, "a")` with axes ("a", "b") is the same work as `psum(x, "p")` with axes ("p", "q"),
and is not the same as `psum(x, "a")` with axes ("b", "a"). So names cannot just be ignored. Each is replaced
by the number that it gets when first met, as de Bruijn levels do for bound variables, and the texts compared.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass

import jax
from jax.extend.core import Jaxpr
from jax.sharding import AbstractMesh, Mesh, NamedSharding, Sharding

from remat.compat.jaxprs import inner_eqns
from remat.compat.lowered import destination, is_opaque, lowered_jaxpr, quoted, without_commitment


@dataclass(frozen=True)
class ProgramIdentity:
    """Programs with equal keys do the same work on the same devices, but may label results otherwise."""

    key: Hashable
    axis_names: tuple[Hashable, ...]  # those of two such programs pair up in order
    commits_results: bool
    opaque: bool  # it holds something, such as a callback, that cannot be compared


def identify(
    traced: jax.stages.Traced, lowered: jax.stages.Lowered, surroundings: Iterable[Hashable]
) -> ProgramIdentity:
    """Identify a call's program. `surroundings` is the shardings and settings that it was lowered under.

    The lowered text says what is computed. It leaves out the devices, weak types, and which arguments
    were dropped as unused.
    """
    (jaxpr, used), (devices, commits), text = lowered_jaxpr(traced), destination(lowered), lowered.as_text()
    numbers: dict[Hashable, int] = {}
    meshes = [_nameless(place, numbers) for place in (*surroundings, *_places_in(jaxpr))]
    types = [
        (type(atom.aval), *(getattr(atom.aval, field, None) for field in ("shape", "dtype", "weak_type")))
        for atom in (*jaxpr.invars, *jaxpr.outvars)
    ]
    digest = _digest(without_commitment(text) if len(devices) == 1 else text, numbers)
    key = digest, devices, (*dict.fromkeys(filter(None, meshes)),), (*types,), (*used,)
    opaque = is_opaque(text)
    return ProgramIdentity(object() if opaque else key, tuple(numbers), commits, opaque)


def _places_in(jaxpr: Jaxpr) -> Iterator[Hashable]:
    """The shardings and meshes that a jaxpr mentions, at any depth."""
    for eqn in (each for outer in jaxpr.eqns for each in (outer, *inner_eqns(outer))):
        for param in eqn.params.values():
            items = param if isinstance(param, tuple | list) else (param,)
            yield from (item for item in items if isinstance(item, Sharding | Mesh | AbstractMesh))


def _nameless(place: Hashable, numbers: dict[Hashable, int]) -> Hashable:
    """`place` with each axis name replaced by its number. None if it says no more than the devices do."""
    mesh = place.mesh if isinstance(place, NamedSharding) else place
    if not isinstance(mesh, Mesh | AbstractMesh):
        return None if isinstance(place, Sharding) and place.num_devices == 1 else place
    axes = tuple(numbers.setdefault(name, len(numbers)) for name in mesh.axis_names)
    devices = tuple(mesh.devices.flat) if isinstance(mesh, Mesh) and axes else None
    return (axes, mesh.axis_sizes, mesh.axis_types, devices) if axes else None


def _digest(text: str, numbers: dict[Hashable, int]) -> bytes:
    if erased := {quoted(name): f"\0{number}" for name, number in numbers.items()}:
        text = re.sub("|".join(map(re.escape, erased)), lambda match: erased[match[0]], text)
    return hashlib.sha256(text.encode()).digest()
