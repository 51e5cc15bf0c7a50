"""What a plan file holds, apart from the planner's classes. docs/plans.md describes it for users.

A schema is a type, a dict of schemas, a list of one schema for any length, a tuple of schemas for a list of
that length, or a function that gives one. A key that ends in "?" may be absent or null. Other keys are
ignored. A change here needs a new version, and a migration from the last.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

Json: TypeAlias = Any
Schema: TypeAlias = type | Mapping[str, "Schema"] | Sequence["Schema"] | Callable[[Json], "Schema"]
Keys: TypeAlias = dict[str, Schema]

FORMAT = "remat-plan"
VERSION = 4


def _step(data: Json) -> Schema:
    return {"spans": [SPAN]} if isinstance(data, dict) and "spans" in data else SPAN


def _option(data: Json) -> Schema:
    return type(data) if isinstance(data, bool | int | float) else str


def _number(data: Json) -> Schema:
    """Some tools write 0.0 as 0."""
    return int if type(data) is int else float


TILES: Keys = {"offset": int, "way": int, "count": int}
CHOICE: Keys = {
    "region?": bool,
    "saved?": [int],
    "offloaded?": [int],
    "offloaded_inputs?": [int],
    "tiles?": [TILES],
    "bodies?": [[_step]],
    "checkpoints?": int,
    "with_gradient?": bool,
}
SPAN: Keys = {"start": int, "stop": int, "choice": CHOICE}
HINT: Keys = {"steps": [_step], "fence": bool, "tile?": bool, "limit_bytes?": int}
PROGRAM: Keys = {"digest?": str, "name": str, "arguments": [(str, str)], "ops": [str]}
OPTIONS: Keys = {"argnums": [int], "tile": bool, "offload": bool, "compiler_options": [(str, _option)]}
OPTIONS |= {"tune?": bool}
_TARGET_1: Keys = {
    "jax_version": str,
    "device_kind": str,
    "mesh": [(str, int)],
    "splits": [[[(str, int)]]],
    "varied": [int],
}
TARGET: Keys = {**_TARGET_1, "compiler": str}
_ROW_1: Keys = {"action": str, "file": str, "line": int, "code": str, "detail": str}
_ROW_1 |= {"size_bytes": int, "flops": int}
ROW: Keys = {**_ROW_1, "module": str}
_FIGURES_1: Keys = {
    **dict.fromkeys(("peak_bytes", "budget_bytes", "unplanned_bytes", "extra_flops", "unplanned_flops"), int),
    "notes": [str],
    "rows": [_ROW_1],
}
_FIGURES_2: Keys = {**_FIGURES_1, "host_bytes?": int, "unplanned_is_estimate": bool, "digest": str}
FIGURES: Keys = {**_FIGURES_2, "rows": [ROW], "collectives?": [(str, int)]}
FIGURES |= {"estimated_extra_time?": _number, "tuned_seconds?": [_number]}
_REQUEST: Keys = {"request": {"program": PROGRAM, "options": OPTIONS, "target": TARGET}, "hint?": HINT}
_VERSIONS: dict[int, Keys] = {
    1: {**_FIGURES_1, "identity": PROGRAM, "setting": {**_TARGET_1, "argnums": [int]}, "layout?": HINT},
    2: {**_FIGURES_2, **_REQUEST},
    3: {**FIGURES, **_REQUEST},
    4: {**FIGURES, **_REQUEST},  # An older reader would take no notice of a hint's limit.
}
# What an edit could turn into a figure that was never measured.
_SIGNED = {1: ("peak_bytes", "budget_bytes", "layout"), 2: ("peak_bytes", "budget_bytes", "digest", "hint")}


def checksum(document: Json) -> str:
    signed = [document.get(key) for key in _SIGNED[min(document["version"], 2)]]
    if document["version"] > 1:
        signed += [document["request"]["target"][key] for key in ("mesh", "splits")]
    return hashlib.sha256(json.dumps(signed, sort_keys=True).encode()).hexdigest()[:16]


def current(document: Json) -> Json:
    """A document of any released version as one of `VERSION`, or a `ValueError` that points at its fault.

    It has every key of the schema and no other, and tuples for lists.
    """
    if type(version := document.get("version")) is not int or version not in _VERSIONS:
        raise ValueError(f"version should be a positive integer, but is {version!r}")
    _parsed(_VERSIONS[version], document, "")
    if document.get("checksum") != checksum(document):
        raise ValueError("its checksum does not match its contents")
    for migrate in (_from_version_1, _from_version_2)[version - 1 :]:
        document = migrate(document)
    return _parsed(_VERSIONS[VERSION], document, "")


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


def _from_version_2(old: Json) -> Json:
    return old | {"rows": [row | {"module": ""} for row in old["rows"]], "collectives": None}


def _parsed(schema: Schema, data: Json, where: str) -> Json:
    if callable(schema) and not isinstance(schema, type):
        schema = schema(data)
    if isinstance(schema, dict) and isinstance(data, dict):
        found = {}
        for key, part in schema.items():
            name = key.removesuffix("?")
            if name == key and name not in data:
                raise ValueError(f"{f'{where}.{name}'.lstrip('.')} is missing")
            is_absent = name != key and data.get(name) is None
            found[name] = None if is_absent else _parsed(part, data[name], f"{where}.{name}")
        return found
    if isinstance(data, list) and (
        isinstance(schema, list) or (isinstance(schema, tuple) and len(schema) == len(data))
    ):
        return tuple(_parsed(schema[n % len(schema)], item, f"{where}[{n}]") for n, item in enumerate(data))
    if type(data) is not schema:
        raise ValueError(f"{where.lstrip('.')} has the wrong type: {json.dumps(data)[:40]}")
    return data
