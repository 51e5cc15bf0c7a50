"""What a plan file holds, apart from the planner's classes. docs/plans.md describes it for users.

A shape is a type, a dict of shapes, a list of one shape for any length, a tuple of shapes for a list of that
length, or a function that gives one. A key that ends in "?" may be absent or null. Other keys are ignored.
"""

from __future__ import annotations

import hashlib
import json
from typing import Any, TypeAlias

Json: TypeAlias = Any
Shape: TypeAlias = Any

FORMAT = "remat-plan"
VERSION = 2


def _step(data: Json) -> Shape:
    return {"spans": [_SPAN]} if isinstance(data, dict) and "spans" in data else _SPAN


def _option(data: Json) -> Shape:
    return type(data) if isinstance(data, bool | int | float) else str


_CHOICE = {
    "region?": bool,
    "saved?": [int],
    "offloaded?": [int],
    "offloaded_inputs?": [int],
    "tiles?": [{"offset": int, "way": int, "count": int}],
    "bodies?": [[_step]],
    "checkpoints?": int,
}
_SPAN = {"start": int, "stop": int, "choice": _CHOICE}
_HINT = {"steps": [_step], "fence": bool, "tile?": bool}
_PROGRAM = {"digest?": str, "name": str, "arguments": [(str, str)], "ops": [str]}
_TARGET = {
    "jax_version": str,
    "device_kind": str,
    "mesh": [(str, int)],
    "splits": [[[(str, int)]]],
    "varied": [int],
}
_ROW = {"action": str, "file": str, "line": int, "code": str, "detail": str, "size_bytes": int, "flops": int}
_FIGURES = {
    **dict.fromkeys(("peak_bytes", "budget_bytes", "unplanned_bytes", "extra_flops", "unplanned_flops"), int),
    "rows": [_ROW],
    "notes": [str],
}
_SHAPES = {
    1: {**_FIGURES, "identity": _PROGRAM, "setting": {**_TARGET, "argnums": [int]}, "layout?": _HINT},
    2: {
        **_FIGURES,
        "host_bytes?": int,
        "unplanned_is_estimate": bool,
        "digest": str,
        "request": {
            "program": _PROGRAM,
            "options": {
                "argnums": [int],
                "tile": bool,
                "offload": bool,
                "compiler_options": [(str, _option)],
            },
            "target": {**_TARGET, "compiler": str},
        },
        "hint?": _HINT,
    },
}
# What an edit could turn into a figure that was never measured.
_SIGNED = {1: ("peak_bytes", "budget_bytes", "layout"), 2: ("peak_bytes", "budget_bytes", "digest", "hint")}


def checksum(document: Json) -> str:
    signed = [document.get(key) for key in _SIGNED[document["version"]]]
    if document["version"] > 1:
        signed += [document["request"]["target"][key] for key in ("mesh", "splits")]
    return hashlib.sha256(json.dumps(signed, sort_keys=True).encode()).hexdigest()[:16]


def current(document: Json) -> Json:
    """A document of any released version as one of `VERSION`, or a `ValueError` that points at its fault."""
    if type(version := document.get("version")) is not int or version not in _SHAPES:
        raise ValueError(f"version should be a positive integer, but is {version!r}")
    _check(_SHAPES[version], document, "")
    if document.get("checksum") != checksum(document):
        raise ValueError("its checksum does not match its contents")
    return _from_version_1(document) if version == 1 else document


def _from_version_1(old: Json) -> Json:
    """Its digests are of a form of the graph that only its own planner knew, and it holds no options."""
    hint = old.get("layout")
    options = {
        "argnums": old["setting"]["argnums"],
        "tile": hint is None or bool(hint.get("tile")),
        "offload": '"offloaded' in json.dumps(hint),
        "compiler_options": [],
    }
    program, target = old["identity"] | {"digest": None}, old["setting"] | {"compiler": ""}
    request = {"program": program, "options": options, "target": target}
    return old | {"request": request, "hint": hint, "digest": "", "unplanned_is_estimate": False}


def _check(shape: Shape, data: Json, where: str) -> None:
    if isinstance(shape, dict) and isinstance(data, dict):
        for key, part in shape.items():
            name = key.removesuffix("?")
            if name == key and name not in data:
                raise ValueError(f"{f'{where}.{name}'.lstrip('.')} is missing")
            if name == key or data.get(name) is not None:
                _check(part, data[name], f"{where}.{name}")
    elif isinstance(data, list) and (
        isinstance(shape, list) or (isinstance(shape, tuple) and len(shape) == len(data))
    ):
        for index, item in enumerate(data):
            _check(shape[index % len(shape)], item, f"{where}[{index}]")
    elif callable(shape) and not isinstance(shape, type):
        _check(shape(data), data, where)
    elif type(data) is not shape:
        raise ValueError(f"{where.lstrip('.')} has the wrong type: {json.dumps(data)[:40]}")
