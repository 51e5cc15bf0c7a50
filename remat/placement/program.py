"""The identity of a lowered program once its mesh axes' names are erased."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr
from jax.sharding import AbstractMesh, Mesh, NamedSharding, Sharding

# The text refers to Python callbacks and to hoisted constants by position, so it does not identify them.
_OPAQUE = re.compile(
    r"custom_call @\w*(?:callback|CustomSPMDPartitioning|InspectSharding)|is_host_transfer|jax\.const"
)


@dataclass(frozen=True)
class Program:
    """Programs with equal keys do the same work on the same devices; their `axis_names` pair up in order."""

    key: Hashable
    axis_names: tuple[Any, ...]
    opaque: bool = False  # it holds something, such as a callback, that cannot be compared


def identify(traced: Any, lowered: Any, leaves: Sequence[Any], surroundings: Iterable[Any]) -> Program:
    """Identify a call's program. `surroundings` is whatever else may choose its devices or name an axis.

    The lowered text says what is computed. It leaves out the devices, weak types, and which arguments
    were dropped as unused, so those come from the arguments and the jaxpr.
    """
    jaxpr = traced.lojax.jaxpr
    places = [*(getattr(leaf, "sharding", None) for leaf in leaves), *surroundings, *_places_in(jaxpr)]
    numbers: dict[Any, int] = {}
    layout = tuple(_nameless(place, numbers) for place in places)
    committed = tuple(getattr(leaf, "committed", False) for leaf in leaves)
    types = tuple(_type(aval) for aval in (*jaxpr.in_avals, *jaxpr.out_avals))
    _, used = dce_jaxpr(jaxpr.jaxpr, [True] * len(jaxpr.out_avals))
    text = lowered.as_text()
    if _OPAQUE.search(text):
        return Program(object(), tuple(numbers), opaque=True)
    return Program((_digest(text, numbers), layout, committed, types, tuple(used)), tuple(numbers))


def _places_in(jaxpr: Any) -> Iterator[Any]:
    """The shardings, meshes and devices that a jaxpr mentions, at any depth."""
    for eqn in jaxpr.eqns:
        for param in eqn.params.values():
            for item in param if isinstance(param, tuple | list) else (param,):
                if isinstance(item, Sharding | Mesh | AbstractMesh | jax.Device):
                    yield item
        for inner in jaxprs_in_params(eqn.params):
            yield from _places_in(inner)


def _nameless(place: Any, numbers: dict[Any, int]) -> Any:
    """`place` with each axis name replaced by its number, which a name gets when it is first met."""
    if isinstance(place, NamedSharding):
        place = place.mesh
    if not isinstance(place, Mesh | AbstractMesh):
        return place
    axes = tuple(numbers.setdefault(name, len(numbers)) for name in place.axis_names)
    devices = tuple(place.devices.flat) if isinstance(place, Mesh) and axes else None
    return (axes, place.axis_sizes, place.axis_types, devices) if axes else place


def _type(aval: Any) -> tuple[Any, ...]:
    return type(aval), *(getattr(aval, field, None) for field in ("shape", "dtype", "weak_type"))


def _digest(text: str, numbers: dict[Any, int]) -> Hashable:
    erased = {_quoted(name): f"\0{number}" for name, number in numbers.items()}
    if erased:
        text = re.sub("|".join(map(re.escape, erased)), lambda match: erased[match[0]], text)
    return hashlib.sha256(text.encode()).digest()


def _quoted(name: Any) -> str:
    """A string as MLIR prints it."""
    plain = set(range(32, 127)) - {ord('"')}
    characters = (
        chr(byte) if byte in plain else f"\\{byte:02X}" for byte in str(name).replace("\\", "\\\\").encode()
    )
    return f'"{"".join(characters)}"'
