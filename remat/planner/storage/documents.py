"""Records as documents of the current schema, and back. Only the keys that the schema lists are written."""

from __future__ import annotations

from remat.graph.sources import short_name
from remat.planner.emit.explain import Decision
from remat.planner.solver.steps import Choice, Layout, Nest, Span, Steps, Tiles
from remat.planner.storage import schema
from remat.planner.storage.records import Options, Record
from remat.planner.storage.schema import Json
from remat.planner.trace.identity import Identity
from remat.planner.verify.setting import Setting
from remat.targets.target import CompilerOption, CompilerOptions


def document_of(record: Record) -> Json:
    options, layout = record.options, record.layout
    request = {
        "program": _fields(record.identity, schema.PROGRAM),
        "options": _fields(options, schema.OPTIONS, compiler_options=_shareable(options.compiler_options)),
        "target": _fields(record.setting, schema.TARGET),
    }
    rows = [_fields(row, schema.ROW, file=short_name(row.file)) for row in record.rows]
    hint = layout and _fields(layout, schema.HINT, steps=_written_steps(layout.steps))
    return _fields(record, schema.FIGURES, rows=rows, request=request, hint=hint)


def record_of(document: Json) -> Record:
    """`document` is as `schema.current` gives it."""
    figures = document | {"rows": tuple(Decision(**row) for row in document["rows"])}
    request, hint = figures.pop("request"), figures.pop("hint")
    options = request["options"] | {"tune": bool(request["options"]["tune"])}
    return Record(
        **figures,
        identity=Identity(**request["program"]),
        options=Options(**options | {"compiler_options": _shareable(options["compiler_options"])}),
        setting=Setting(**request["target"]),
        layout=hint
        and Layout(_read_steps(hint["steps"]), hint["fence"], bool(hint["tile"]), hint["limit_bytes"]),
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
        else _fields(step, schema.SPAN, choice=_written_choice(step.choice))
        for step in steps
    ]


def _written_choice(choice: Choice) -> Json:
    tiles = [_fields(each, schema.TILES) for each in choice.tiles]
    return _present(
        _fields(choice, schema.CHOICE, tiles=tiles, bodies=list(map(_written_steps, choice.bodies)))
    )


def _read_steps(steps: Json) -> Steps:
    return tuple(Nest(tuple(map(_read_span, s["spans"]))) if "spans" in s else _read_span(s) for s in steps)


def _read_span(span: Json) -> Span:
    choice = _present(span["choice"])
    tiles = tuple(Tiles(**each) for each in choice.pop("tiles", ()))
    bodies = tuple(map(_read_steps, choice.pop("bodies", ())))
    return Span(span["start"], span["stop"], Choice(**choice, tiles=tiles, bodies=bodies))


def _fields(value: Json, keys: schema.Keys, /, **converted: Json) -> Json:
    """The attributes of `value` that the schema lists. Those that are not plain come `converted`."""
    names = (key.removesuffix("?") for key in keys)
    return {name: getattr(value, name) for name in names} | converted


def _present(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value}
