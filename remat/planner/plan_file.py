"""Plans as versioned JSON. docs/plans.md describes the format."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
import os
import types
import typing
from pathlib import Path
from typing import Any, TypeVar

from remat._files import write_atomically

T = TypeVar("T")

FORMAT = "remat-plan"
VERSION = 1
MOST_BYTES = 64 * 2**20


def save(plan: Any, path: str | os.PathLike[str]) -> None:
    fields = _encoded(plan)
    document = {"format": FORMAT, "version": VERSION, "checksum": _checksum(fields), **fields}
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in document.items())
    write_atomically(path, "{\n" + ",\n".join(lines) + "\n}\n")


def load(kind: type[T], path: str | os.PathLike[str]) -> T:
    document = _read(Path(path))
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(
            f'{path} is JSON, but not a remat plan: it lacks "format": "{FORMAT}". Plan.save writes one.'
        )
    version = document.get("version")
    if type(version) is int and version > VERSION:
        raise ValueError(
            f"{path} is a plan of format version {version}, which is newer than this remat reads "
            f"({VERSION}). Upgrade remat, or plan again."
        )
    try:
        if type(version) is not int or version < 1:
            raise ValueError(f"version should be a positive integer, but is {version!r}")
        plan: T = _decoded(kind, document, "")
        # An edited layout would be applied on trust, and might not fit its budget.
        if document.get("checksum") != _checksum(document):
            raise ValueError("its checksum does not match its contents")
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is a damaged or edited plan: {error}. Plan again.") from None
    return plan


def _read(path: Path) -> Any:
    with path.open("rb") as file:
        data = file.read(MOST_BYTES + 1)
    if len(data) > MOST_BYTES:
        raise ValueError(f"{path} is over {MOST_BYTES // 2**20} MiB, so it is not a remat plan.")
    if not data.strip():
        raise ValueError(f"{path} is empty, so it is not a remat plan. Plan again and save it.")
    try:
        return json.loads(data)  # from bytes, it detects a BOM and UTF-16
    except (ValueError, RecursionError) as error:
        if FORMAT.encode() in data or b'{"format":"remat-plan"'.startswith(b"".join(data.split())):
            raise ValueError(
                f"{path} is a truncated or damaged plan ({error}). Plan again and save it."
            ) from None
        raise ValueError(f"{path} is not a remat plan: it is not valid JSON ({error}).") from None


def _checksum(fields: dict[str, Any]) -> str:
    decisive = [fields.get(key) for key in ("peak_bytes", "budget_bytes", "layout")]
    return hashlib.sha256(json.dumps(decisive, sort_keys=True).encode()).hexdigest()[:16]


def _encoded(value: Any) -> Any:
    """Plain JSON data. Fields at their defaults are left out, so a new field needs no new version."""
    if dataclasses.is_dataclass(value):
        pairs = ((field, getattr(value, field.name)) for field in _fields(type(value)))
        return {field.name: _encoded(item) for field, item in pairs if item != field.default}
    return [_encoded(item) for item in value] if isinstance(value, tuple) else value


def _decoded(kind: Any, data: Any, where: str) -> Any:
    """`data` as the annotated type `kind`, or a `ValueError` that points at the fault."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return _decoded(next((part for part in parts if _resembles(part, data)), parts[0]), data, where)
    if origin is tuple and isinstance(data, list):
        kinds = [parts[0]] * len(data) if parts[-1] is Ellipsis else parts
        if len(kinds) == len(data):
            return tuple(
                _decoded(k, item, f"{where}[{i}]")
                for i, (k, item) in enumerate(zip(kinds, data, strict=True))
            )
    elif isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(data, dict):
        if missing := _required(kind) - data.keys():
            raise ValueError(f"{f'{where}.{min(missing)}'.lstrip('.')} is missing")
        present = [field.name for field in _fields(kind) if field.name in data]
        return kind(**{name: _decoded(_hints(kind)[name], data[name], f"{where}.{name}") for name in present})
    elif type(data) is kind:
        return data
    raise ValueError(f"{where.lstrip('.')} has the wrong type: {json.dumps(data)[:40]}")


def _resembles(kind: Any, data: Any) -> bool:
    if dataclasses.is_dataclass(kind):
        return isinstance(data, dict) and _required(kind) <= data.keys()
    return type(data) is kind


def _fields(kind: Any) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(kind) if not field.name.startswith("_")]


def _required(kind: Any) -> set[str]:
    return {field.name for field in _fields(kind) if field.default is dataclasses.MISSING}


_hints = functools.cache(typing.get_type_hints)
