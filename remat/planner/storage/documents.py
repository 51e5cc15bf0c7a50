"""Records as documents of the current schema, and back. Only the keys that the schema lists are written."""

from __future__ import annotations

from remat.graph.sources import short_name
from remat.planner.emit.explain import Decision
from remat.planner.solver.steps import Choice, Layout, Nest, Span, Steps, Tiles
from remat.planner.storage.records import Options, Record
from remat.planner.storage.schema import (
    CHOICE,
    FIGURES,
    HINT,
    OPTIONS,
    PROGRAM,
    ROW,
    SPAN,
    TARGET,
    TILES,
    Json,
    Keys,
)
from remat.planner.trace.identity import Identity
from remat.planner.verify.setting import Setting
from remat.targets.target import CompilerOption, CompilerOptions


def document_of(record: Record) -> Json:
    options, layout = record.options, record.layout
    request = {
        "program": _fields(vars(record.identity), PROGRAM),
        "options": _fields(vars(options), OPTIONS, compiler_options=_shareable(options.compiler_options)),
        "target": _fields(vars(record.setting), TARGET),
    }
    rows = [_fields(vars(row), ROW, file=short_name(row.file)) for row in record.rows]
    hint = layout and _fields(vars(layout), HINT, steps=_written_steps(layout.steps))
    return _fields(vars(record), FIGURES, rows=rows, request=request, hint=hint)


def record_of(document: Json) -> Record:
    request, hint = document["request"], document.get("hint")
    options = _fields(request["options"], OPTIONS)
    return Record(
        **_fields(document, FIGURES, rows=tuple(Decision(**_fields(row, ROW)) for row in document["rows"])),
        identity=Identity(**_fields(request["program"], PROGRAM)),
        options=Options(**options | {"compiler_options": _shareable(options["compiler_options"])}),
        setting=Setting(**_fields(request["target"], TARGET)),
        layout=hint and Layout(_read_steps(hint["steps"]), hint["fence"], bool(hint.get("tile"))),
    )


def _shareable(options: CompilerOptions) -> CompilerOptions:
    """Without those that name files: they would show the author's folders, and write to the reader's."""

    def names_a_file(name: str, value: CompilerOption) -> bool:
        words = {"dump", "dir", "file", "path", "from", "to"}
        return isinstance(value, str) and ("/" in value or not words.isdisjoint(name.split("_")))

    return tuple(option for option in options if not names_a_file(*option))


def _written_steps(steps: Steps) -> Json:
    return [
        {"spans": _written_steps(step.spans)}
        if isinstance(step, Nest)
        else _fields(vars(step), SPAN, choice=_written_choice(step.choice))
        for step in steps
    ]


def _written_choice(choice: Choice) -> Json:
    tiles = [_fields(vars(each), TILES) for each in choice.tiles]
    return _present(
        _fields(vars(choice), CHOICE, tiles=tiles, bodies=list(map(_written_steps, choice.bodies)))
    )


def _read_steps(steps: Json) -> Steps:
    return tuple(Nest(tuple(map(_read_span, s["spans"]))) if "spans" in s else _read_span(s) for s in steps)


def _read_span(span: Json) -> Span:
    choice = span["choice"]
    tiles = tuple(Tiles(**_fields(each, TILES)) for each in choice.get("tiles") or ())
    bodies = tuple(map(_read_steps, choice.get("bodies") or ()))
    present = _present(_fields(choice, CHOICE, tiles=tiles, bodies=bodies))
    return Span(span["start"], span["stop"], Choice(**present))


def _fields(data: Json, keys: Keys, /, **converted: Json) -> Json:
    """What `data` has for the schema's keys, as plain values. Those that are not plain come `converted`."""
    names = (key.removesuffix("?") for key in keys)
    return {name: _frozen(data.get(name)) for name in names} | converted


def _present(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value}


def _frozen(data: Json) -> Json:
    return tuple(map(_frozen, data)) if isinstance(data, list) else data
