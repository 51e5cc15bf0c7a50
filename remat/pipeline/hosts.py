"""What processes tell each other, apart from activations and gradients.

JAX matches transfers between hosts by the order of the calls, and swaps data silently if that order
differs. So nothing is transferred until every process is known to be about to do the same thing.

A process that ends, as after an exception in the user's own code, would wait five minutes for the others in
JAX's shutdown, while they wait for it here. So on its way out it joins one more exchange, and says why.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import hashlib
import itertools
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from numpy.typing import ArrayLike, NDArray

from remat._types import Array, DType, PyTree, Shape
from remat.compat.transfers import ADDRESS_FLAG, CHANNELS_FLAG, serves_every_interface, transfer_address
from remat.pipeline.devices import processes_of
from remat.placement.hosts import all_gathered, several

T = TypeVar("T")
_Bytes: TypeAlias = NDArray[np.uint8]

_TOPICS = (
    "the call",
    "the schedule",
    "the devices",
    "the shapes of the parameters",
    "the shapes of the batch",
    "the shapes that the stages return",
)
_LEAVING = "leaving"
_TEXT_BYTES = 320
_DIGEST_CHARACTERS = 16


def agreed(work: Callable[[], T], describe: Callable[[T], Sequence[str]] = lambda _: ()) -> T:
    """`work()`, once it has succeeded in every process and all `describe` it alike, topic by topic."""
    if not several():
        return work()
    try:
        result = work()
        texts = [*describe(result)]
    except Exception as error:
        fail(error)
    reports = _exchange(texts, None)
    _raise_others([report[-1] for report in reports])
    for index, topic in enumerate(_TOPICS):
        views = [report[index] for report in reports]
        if others := [process for process, view in enumerate(views) if view != views[0]]:
            ours, theirs = (views[process][_DIGEST_CHARACTERS:] for process in (0, others[0]))
            detail = f": {ours}, against {theirs}" if ours != theirs else ""
            raise ValueError(
                f"Processes 0 and {others[0]} disagree on {topic}{detail}. Nothing was transferred. "
                "Every process must build the same pipeline, and call it with arrays of the same shapes."
            )
    return result


def fail(error: Exception) -> NoReturn:
    """Raise `error`, in place of the next `agreed`, where the other processes then raise too."""
    if several() and not _farewells():
        _exchange([], error)
    raise error


def _exchange(texts: Sequence[str], error: BaseException | None) -> list[list[str]]:
    """Every process's texts and error. The message has one size, so this works whatever they disagree on."""
    _raise_others(_farewells())
    padded = [*texts, *[""] * (len(_TOPICS) - len(texts))]
    signed = [hashlib.sha256(text.encode()).hexdigest()[:_DIGEST_CHARACTERS] + text for text in padded]
    rows = all_gathered(np.stack([*map(_encoded, signed), _encoded(_summary(error))]))
    reports = [[_decoded(row) for row in report] for report in rows]
    if any(report[0][_DIGEST_CHARACTERS:] == _LEAVING for report in reports):
        _farewells().extend(report[-1] for report in reports)
    return reports


@functools.cache
def _farewells() -> list[str]:
    """What each process said in the exchange at which one left. There can be no more after that."""
    atexit.register(_leave)  # Later than JAX's own handler, so it runs first.
    return []


def _leave() -> None:
    if jax.distributed.is_initialized():
        error = getattr(sys, "last_value", None) or SystemExit("It ended while this one had calls to make.")
        with contextlib.suppress(RuntimeError, ValueError):  # Another has left already, or has died.
            _exchange([_LEAVING], error)


def conclude(values: Sequence[Array], source: int, error: BaseException | None) -> list[Array]:
    """Give every process the small `values` of process `source`, or raise if any process has an error."""
    mine = error is None and source == jax.process_index()
    arrays = [_local_copy(value) if mine else np.zeros(value.shape, value.dtype) for value in values]
    rows = all_gathered(np.concatenate([_encoded(_summary(error)), *map(_as_bytes, arrays)]))
    if error is not None:
        raise error
    _raise_others([_decoded(row[:_TEXT_BYTES]) for row in rows])
    parts = np.split(rows[source], np.cumsum([_TEXT_BYTES, *(array.nbytes for array in arrays)]))[1:]
    return [jnp.asarray(_from_bytes(part, like)) for part, like in zip(parts, arrays, strict=False)]


def on_every_host(array: Array) -> NDArray[np.generic]:
    """A NumPy copy of an array, wherever its devices are. Every process must make this call."""
    if not several() or not isinstance(array, jax.Array) or not array.committed:
        return np.array(array)
    from jax.experimental import multihost_utils

    devices: set[jax.Device] = array.sharding.device_set
    if not array.is_fully_replicated:
        array = jax.device_put(array, NamedSharding(array.sharding.mesh, jax.P()))  # type: ignore[attr-defined]
    mine = jax.process_index() == min(device.process_index for device in devices)
    local = _local_copy(array) if mine else np.zeros(array.shape, array.dtype)
    # As bytes, because the broadcast is a sum, which would change -0.0 and the payload of a NaN.
    return _from_bytes(multihost_utils.broadcast_one_to_all(_as_bytes(local), is_source=mine), local)


def maximum(counts: PyTree) -> PyTree:
    """The largest of each whole number over all processes. `counts` is a list, or a list of lists."""
    array = np.array(counts, np.int64)
    if several():  # As bytes, because JAX would narrow them to 32 bits.
        array = all_gathered(_as_bytes(array)).view(np.int64).max(axis=0).reshape(array.shape)
    return tuple(array.tolist())


def check_transfers(meshes: Sequence[Mesh]) -> None:
    """Refuse a set-up in which transfers between these meshes would fail part-way, or never end."""
    for index, (mesh, following) in enumerate(itertools.pairwise(meshes)):
        if processes_of(mesh) == processes_of(following):
            continue
        if mesh.shape != following.shape:
            raise ValueError(
                f"Stages {index} and {index + 1} are on different hosts, so JAX needs their meshes to have "
                f"the same axes, but they have {dict(mesh.shape)} and {dict(following.shape)}."
            )
        address = transfer_address()
        if address.endswith(":0") or (not address and mesh.devices.flat[0].platform == "cpu"):
            raise ValueError(
                f"Stages {index} and {index + 1} are on different hosts, but {ADDRESS_FLAG} is {address!r}, "
                'where no peer can connect. Set it to "HOST:PORT", with a free port other than 0, before '
                "jax.distributed.initialize."
            )
        if serves_every_interface():
            raise ValueError(
                f"{ADDRESS_FLAG} is set but {CHANNELS_FLAG} is not, so activations and gradients would be "
                "served on every network interface, to anyone. Set it to this host's private address, as in "
                f'"{address.rpartition(":")[0]}:0", before jax.distributed.initialize.'
            )


def describe(arrays: Mapping[str, Array | jax.ShapeDtypeStruct]) -> str:
    """The types of named arrays, and the devices of those that would be sent from one host to another."""

    def text(array: Array | jax.ShapeDtypeStruct) -> str:
        aval = array if isinstance(array, jax.ShapeDtypeStruct) else jax.typeof(array)
        return _type_text(
            aval.shape, aval.dtype, array.sharding if getattr(array, "committed", False) else None
        )

    return ", ".join(f"{name} {text(array)}" for name, array in arrays.items())


@functools.lru_cache(maxsize=2**12)  # Every step describes every array, before it can start.
def _type_text(shape: Shape, dtype: DType, sharding: PyTree) -> str:
    if sharding is None:
        return f"{dtype}{list(shape)}"
    devices = sorted(device.id for device in sharding.device_set)
    return f"{dtype}{list(shape)} on devices {devices} {sharding.shard_shape(shape)}"


def _raise_others(summaries: Sequence[str]) -> None:
    for process, summary in enumerate(summaries):
        if summary:
            raise RuntimeError(f"Process {process} failed, so this one stops too. {summary}")


def _summary(error: BaseException | None) -> str:
    return "" if error is None else f"On {socket.gethostname()}: {type(error).__name__}: {error}"


def _local_copy(array: Array) -> NDArray[np.generic]:
    return np.asarray(array.addressable_data(0))


def _as_bytes(array: NDArray[np.generic]) -> _Bytes:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _from_bytes(data: ArrayLike, like: NDArray[np.generic]) -> NDArray[np.generic]:
    return np.array(data, np.uint8).view(like.dtype).reshape(like.shape)


def _encoded(text: str) -> _Bytes:
    return np.frombuffer(text.encode(errors="replace")[:_TEXT_BYTES].ljust(_TEXT_BYTES, b"\0"), np.uint8)


def _decoded(row: _Bytes) -> str:
    return str(row.tobytes().rstrip(b"\0").decode(errors="ignore"))
