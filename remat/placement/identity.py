"""The identity of a lowered program, apart from what makes no difference to the compiler.

On a 2x2 mesh, `psum(x, "a")` with axes ("a", "b") is the same work as `psum(x, "p")` with axes ("p", "q"),
and is not the same as `psum(x, "a")` with axes ("b", "a"). So names cannot just be ignored. Each is replaced
by the number that it gets when first met, as de Bruijn levels do for bound variables, and the texts compared.
"""

from __future__ import annotations

import hashlib
import itertools
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr
from jax.sharding import AbstractMesh, Mesh, NamedSharding, Sharding

from remat._types import Array, Aval, Params
from remat.compat.dispatch import dispatch_facts
from remat.compat.jaxprs import all_eqns, aval_of
from remat.compat.lowered import is_opaque, lowered_jaxpr, quoted, without_commitment
from remat.compat.traces import committed_sharding


@dataclass(frozen=True)
class ProgramIdentity:
    """Programs with equal keys do the same work on the same devices, but may label results otherwise."""

    key: Hashable
    axis_names: tuple[Hashable, ...]  # those of two such programs pair up in order
    commits_results: bool
    opaque: bool  # it holds something, such as a callback, that cannot be compared


def identify(
    traced: jax.stages.Traced, text: str, leaves: list[Array], settings: Sequence[Hashable], options: Params
) -> ProgramIdentity:
    """Identify a call's program. `settings` is the shardings and the context that it was lowered under.

    The lowered `text` says what is computed. It leaves out the devices, weak types, and which arguments
    were dropped as unused. A program that nothing binds to a device runs on the default one, and its results
    are not committed.
    """
    jaxpr, used = lowered_jaxpr(traced)
    named, numbers = [*settings, *_places_in(jaxpr)], dict[Hashable, int]()
    meshes = [_nameless(place, numbers) for place in (*dispatch_facts(leaves)[1], *named)]
    bound = _devices([*map(committed_sharding, itertools.compress(leaves, used)), *named])
    devices = bound or frozenset(jax.device_put(False).devices())
    types = [
        (type(atom.aval), *(getattr(atom.aval, field, None) for field in ("shape", "dtype", "weak_type")))
        for atom in (*jaxpr.invars, *jaxpr.outvars)
    ]
    digest = _digest(without_commitment(text) if len(devices) == 1 else text, numbers)
    # Results of under a byte have a layout of their own, so committed ones cannot be freed in place.
    stays_bound = bool(bound) and any(_is_packed(aval_of(atom)) for atom in jaxpr.outvars)
    key = digest, stays_bound, devices, (*dict.fromkeys(filter(None, meshes)),), (*types,), (*used,)
    opaque = is_opaque(text)
    # An unused argument that is kept or placed may bind the program too, so such a program is not shared.
    is_unsure = len(devices) == 1 and not all(used) and any(map(options.get, ("keep_unused", "in_shardings")))
    return ProgramIdentity(object() if opaque or is_unsure else key, tuple(numbers), bool(bound), opaque)


def _is_packed(aval: Aval) -> bool:
    is_number = hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jnp.number)
    return is_number and jax.dtypes.itemsize_bits(aval.dtype) < 8


def _places_in(jaxpr: Jaxpr) -> Iterator[Hashable]:
    """The shardings and meshes that a jaxpr mentions, at any depth."""
    for eqn in all_eqns(jaxpr):
        for param in eqn.params.values():
            items = param if isinstance(param, tuple | list) else (param,)
            yield from (item for item in items if isinstance(item, Sharding | Mesh | AbstractMesh))


def _devices(places: Iterable[Hashable]) -> frozenset[jax.Device]:
    found: set[jax.Device] = set()
    for place in places:
        place = place.mesh if isinstance(place, NamedSharding) else place
        if isinstance(place, Mesh | Sharding):
            found.update(place.devices.flat if isinstance(place, Mesh) else place.device_set)
    return frozenset(filter(None, found))  # An empty mesh holds one None.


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
