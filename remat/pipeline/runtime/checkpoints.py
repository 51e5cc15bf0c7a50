"""Saving placed trees with Orbax, and restoring them for other cuts or other devices.

Orbax wants arrays that span all hosts, and a stage's do not. So each process writes its own *blocks* as an
Orbax checkpoint of its own, and an index says which part of which of the user's arrays each block is:

    index.json     {"['layers']": {"shape": [6, 8], "blocks": [[0, "3", [[0, 4], [0, 8]]], [1, "4", ...]]}}
    process_0/     "3": rows 0 to 4
    process_1/     "4": rows 4 to 6

To restore, a process reads the blocks that overlap its own shards. No array goes from one host to another.
"""

from __future__ import annotations

import itertools
import json
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from remat._types import Function, PyTree
from remat.pipeline import hosts
from remat.pipeline.devices import replicated, without_mesh
from remat.pipeline.runtime.updates.mpmd import Origin, TreeView
from remat.trees.marks import is_frozen, is_key
from remat.trees.partition import partition

CheckpointPath: TypeAlias = str | os.PathLike[str]
# The start and the stop along each axis.
_Box: TypeAlias = tuple[tuple[int, int], ...]

_INDEX, _VERSION = "index.json", 1


class _Number(np.ndarray):
    """A Python number, as an array."""


class _Shard(NamedTuple):
    """Where one device's part lies in the user's array."""

    process: int
    box: _Box
    device: jax.Device | None


@without_mesh("Saving a pipeline's arrays")
def save(path: CheckpointPath, tree: PyTree, view: TreeView) -> None:
    def write() -> dict[str, Any]:
        index: dict[str, Any] = {}
        own, numbers = {}, itertools.count()
        for array, origin in _arrays(tree, view):
            entry = index.setdefault(origin.name, _described(array, origin) | {"blocks": []})
            data = _plain(array)
            for shard in {shard.box: shard for shard in reversed([*_shards(data, origin)])}.values():
                if all(start < stop for start, stop in shard.box):
                    entry["blocks"].append((shard.process, name := str(next(numbers)), shard.box))
                    if shard.process == jax.process_index():
                        own[name] = _block(data, shard.device)
        if own:
            with _checkpointer() as checkpointer:
                checkpointer.save(scratch / f"process_{jax.process_index()}", own)
        return index

    def start() -> None:
        if _folder(path).exists():
            raise FileExistsError(f"{path} exists, and a checkpoint replaces nothing. Save under a new name.")
        if not jax.process_index():
            shutil.rmtree(_unfinished(path), ignore_errors=True)
            _unfinished(path).mkdir(parents=True)

    def finish() -> None:
        if not jax.process_index():
            written = {process for entry in index.values() for process, _, _ in entry["blocks"]}
            if unseen := [
                process for process in sorted(written) if not (scratch / f"process_{process}").exists()
            ]:
                raise OSError(
                    f"Process 0 cannot see what process {unseen[0]} wrote. Save to a shared file system."
                )
            (scratch / _INDEX).write_text(json.dumps({"version": _VERSION, "arrays": index}), "utf-8")
            scratch.rename(_folder(path))

    hosts.agreed(start, lambda _: [f"save to {path}"])
    scratch = _unfinished(path)
    index = hosts.agreed(write, lambda index: ["save", "", "", json.dumps(index)])
    hosts.agreed(finish)


@without_mesh("Restoring a pipeline's arrays")
def restore(path: CheckpointPath, like: PyTree, view: TreeView) -> PyTree:
    def read() -> PyTree:
        arrays = _arrays(like, view)
        index = _checked_index(path, {origin.name: _described(array, origin) for array, origin in arrays})
        shards = [[s for s in _shards(_plain(a), origin) if _is_mine(s)] for a, origin in arrays]
        wanted: dict[int, set[str]] = defaultdict(set)
        for (_, origin), own in zip(arrays, shards, strict=True):
            for process, name, box in index[origin.name]["blocks"]:
                if any(_overlap(box, shard.box) is not None for shard in own):
                    wanted[process].add(name)
        blocks = {k: x for process, names in wanted.items() for k, x in _read(path, process, names).items()}
        restored = (
            _rebuilt(array, own, index[origin.name], blocks)
            for (array, origin), own in zip(arrays, shards, strict=True)
        )
        filled = partition(_numbers_as_arrays(like))[1].fill(restored)
        return jax.tree.map(
            lambda old, new: new.item() if _is_number(old) else new, like, filled, is_leaf=is_frozen
        )

    return hosts.agreed(read, lambda _: [f"restore from {path}"])


def _folder(path: CheckpointPath) -> Path:
    if "://" in os.fspath(path):
        raise ValueError(f"{path} is a URL. Give a folder on a file system that all hosts share.")
    return Path(path).absolute()


def _unfinished(path: CheckpointPath) -> Path:
    return _folder(path).with_name(f".{_folder(path).name}.unfinished")


def _checkpointer() -> Any:
    """One that waits for no other process."""
    try:
        import orbax.checkpoint as ocp
    except ImportError as error:
        raise ImportError("Saving and restoring need Orbax: pip install orbax-checkpoint") from error
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(me, {me}, barrier_sync_key_prefix=f"remat_{me}")
    arrays = ocp.type_handlers.ArrayHandler(primary_host=me, replica_id=None, use_replica_parallel=False)
    kinds = ocp.type_handlers.create_type_handler_registry(
        (jax.Array, arrays), (np.ndarray, ocp.type_handlers.NumpyHandler())
    )
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone, type_handler_registry=kinds)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _read(path: CheckpointPath, process: int, names: set[str]) -> dict[str, np.ndarray]:
    with _checkpointer() as checkpointer:
        from orbax.checkpoint import RestoreArgs, args

        kinds = {name: RestoreArgs(restore_type=np.ndarray) for name in names}
        some = args.PyTreeRestore(dict.fromkeys(names, np.empty(0)), kinds, partial_restore=True)
        return dict(checkpointer.restore(_folder(path) / f"process_{process}", some))


def _checked_index(path: CheckpointPath, expected: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    if not (file := _folder(path) / _INDEX).is_file():
        raise FileNotFoundError(f"{path} is not a checkpoint that a pipeline saved: it has no {_INDEX}.")
    if (saved := json.loads(file.read_text("utf-8")))["version"] != _VERSION:
        raise ValueError(f"{path} was saved by a newer remat. Upgrade it.")
    index: dict[str, Any] = saved["arrays"]
    for name in (*expected, *index):
        ours, theirs = (
            f"{x[name]['dtype']}{x[name]['shape']}" if name in x else "nothing" for x in (expected, index)
        )
        if ours != theirs and not (
            name in expected and name in index and _is_same_number(expected[name], index[name])
        ):
            raise ValueError(
                f"like{name} is {ours}, but {path} has {theirs} there. Give a tree like the one that was "
                "saved. Only auto_pipeline can restore for other stages."
            )
    return index


def _is_same_number(*entries: Mapping[str, Any]) -> bool:
    """Whether one is a number and the other a scalar of its kind: a step may turn `0` into an array."""
    kinds = {re.sub(r"^(b(?=float)|u)|\d+$", "", entry["dtype"]) for entry in entries}
    return len(kinds) == 1 and not any(e["shape"] for e in entries) and any(e.get("weak") for e in entries)


def _is_number(leaf: PyTree) -> bool:
    return isinstance(leaf, int | float) and not isinstance(leaf, np.generic)


def _numbers_as_arrays(tree: PyTree) -> PyTree:
    return jax.tree.map(
        lambda leaf: np.array(leaf).view(_Number) if _is_number(leaf) else leaf, tree, is_leaf=is_frozen
    )


def _arrays(tree: PyTree, view: TreeView) -> list[tuple[PyTree, Origin]]:
    tree = _numbers_as_arrays(tree)
    return list(zip(partition(tree)[0], view.origins(tree), strict=True))


def _described(array: PyTree, origin: Origin) -> dict[str, Any]:
    """A Python number is weakly typed, as is an array that JAX made of one."""
    is_weak = isinstance(array, _Number) or getattr(array, "weak_type", False)
    return {"dtype": str(array.dtype), "shape": list(origin.shape), "weak": is_weak}


def _plain(array: PyTree) -> PyTree:
    return jax.random.key_data(array) if is_key(array) else array


def _shards(array: PyTree, origin: Origin) -> Iterator[_Shard]:
    """An array that is on no device in particular is the same in every process."""

    def box(index: tuple[slice, ...]) -> _Box:
        spans = (part.indices(size)[:2] for part, size in zip(index, array.shape, strict=True))
        return tuple(
            (a + origin.start, b + origin.start) if k == origin.axis else (a, b)
            for k, (a, b) in enumerate(spans)
        )

    if not getattr(array, "committed", False):
        yield _Shard(0, box((slice(None),) * array.ndim), None)
        return
    for device, index in array.sharding.devices_indices_map(array.shape).items():
        yield _Shard(device.process_index, box(index), device)


def _is_mine(shard: _Shard) -> bool:
    return shard.device is None or shard.process == jax.process_index()


def _block(array: PyTree, device: jax.Device | None) -> jax.Array | np.ndarray:
    """One device's part, in a form that Orbax writes in this process.

    It writes NumPy arrays in process 0 alone, and refuses an array that one of several hosts has whole. So
    the part poses as replicated on another host's device too, where nothing is made or read.
    """
    if device is None:
        return np.asarray(array)
    part = next(shard.data for shard in array.addressable_shards if shard.device == device)
    others = [other for other in jax.devices() if other.process_index != device.process_index]
    sharding = replicated(Mesh(np.array([device, *others[:1]]), ("copies",)))
    return jax.make_array_from_single_device_arrays(part.shape, sharding, [part])


def _overlap(first: _Box, second: _Box) -> _Box | None:
    common = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(first, second, strict=True))
    return common if all(start < stop for start, stop in common) else None


def _rebuilt(
    like: PyTree, shards: list[_Shard], entry: dict[str, Any], blocks: Mapping[str, np.ndarray]
) -> PyTree:
    plain = _plain(like)

    def within(box: _Box, outer: _Box) -> tuple[slice, ...]:
        return tuple(slice(a - start, b - start) for (a, b), (start, _) in zip(box, outer, strict=True))

    def assembled(shard: _Shard) -> np.ndarray:
        data = np.empty([stop - start for start, stop in shard.box], plain.dtype)
        for _, name, box in entry["blocks"]:
            if (common := _overlap(box, shard.box)) is not None:
                data[within(common, shard.box)] = np.asarray(blocks[name])[within(common, box)]
        return data

    if not isinstance(plain, jax.Array):
        return assembled(shards[0])
    array: jax.Array
    if plain.committed:
        parts = [jax.device_put(assembled(shard), shard.device) for shard in shards]
        array = jax.make_array_from_single_device_arrays(
            plain.shape, plain.sharding, parts, dtype=plain.dtype
        )
    else:
        array = jnp.asarray(assembled(shards[0]))
    if entry.get("weak") and getattr(
        like, "weak_type", False
    ):  # Or it would widen the bfloat16 that it meets.
        return _typed_as(like, array) if shards else like
    return jax.random.wrap_key_data(array, dtype=like.dtype) if is_key(like) else array


@jax.jit
def _typed_as(like: jax.Array, array: jax.Array) -> jax.Array:
    """`array` with the weak type of `like`, which only `full_like` passes on."""
    fill: Function = jax.lax.full_like
    for _ in array.shape:
        fill = jax.vmap(fill)
    typed: jax.Array = fill(like, array)
    return typed
