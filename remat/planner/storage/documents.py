"""Records as documents of the current schema, and back. Keys are spelt out, so classes are free to change."""

from __future__ import annotations

from remat.graph.sources import short_name
from remat.planner.emit.explain import Decision
from remat.planner.solver.steps import Choice, Layout, Nest, Span, Steps, Tiles
from remat.planner.storage.records import Options, Record
from remat.planner.storage.schema import Json
from remat.planner.trace.identity import Identity
from remat.planner.verify.setting import Setting
from remat.targets.target import CompilerOptions

_FIGURES = (
    "peak_bytes",
    "budget_bytes",
    "host_bytes",
    "unplanned_bytes",
    "unplanned_is_estimate",
    "extra_flops",
    "unplanned_flops",
    "digest",
    "notes",
)
_PROGRAM = ("digest", "name", "arguments", "ops")
_OPTIONS = ("argnums", "tile", "offload", "compiler_options")
_TARGET = ("jax_version", "device_kind", "compiler", "mesh", "splits", "varied")
_ROW = ("action", "file", "line", "code", "detail", "size_bytes", "flops")
_TILES = ("offset", "way", "count")
_CHOICE = ("region", "saved", "offloaded", "offloaded_inputs", "checkpoints")


def document_of(record: Record) -> Json:
    options = _written(record.options, _OPTIONS)
    options["compiler_options"] = _shareable(record.options.compiler_options)
    layout = record.layout
    return _written(record, _FIGURES) | {
        "rows": [_written(row, _ROW) | {"file": short_name(row.file)} for row in record.rows],
        "request": {
            "program": _written(record.identity, _PROGRAM),
            "options": options,
            "target": _written(record.setting, _TARGET),
        },
        "hint": layout
        and {"steps": _written_steps(layout.steps), "fence": layout.fence, "tile": layout.tile},
    }


def record_of(document: Json) -> Record:
    request, hint = document["request"], document.get("hint")
    options = _read(request["options"], _OPTIONS)
    options["compiler_options"] = _shareable(options["compiler_options"])
    return Record(
        **_read(document, _FIGURES),
        rows=tuple(Decision(**_read(row, _ROW)) for row in document["rows"]),
        identity=Identity(**_read(request["program"], _PROGRAM)),
        options=Options(**options),
        setting=Setting(**_read(request["target"], _TARGET)),
        layout=hint and Layout(_read_steps(hint["steps"]), hint["fence"], bool(hint.get("tile"))),
    )


def _shareable(options: CompilerOptions) -> CompilerOptions:
    """Without those that name files: they would show the author's folders, and write to the reader's."""

    def names_a_file(name: str, value: object) -> bool:
        words = {"dump", "dir", "file", "path", "from", "to"}
        return isinstance(value, str) and ("/" in value or not words.isdisjoint(name.split("_")))

    return tuple(option for option in options if not names_a_file(*option))


def _written_steps(steps: Steps) -> Json:
    return [
        {"spans": _written_steps(step.spans)}
        if isinstance(step, Nest)
        else {"start": step.start, "stop": step.stop, "choice": _written_choice(step.choice)}
        for step in steps
    ]


def _written_choice(choice: Choice) -> Json:
    tiles, bodies = (
        [_written(each, _TILES) for each in choice.tiles],
        list(map(_written_steps, choice.bodies)),
    )
    everything = _written(choice, _CHOICE) | {"tiles": tiles, "bodies": bodies}
    return {key: value for key, value in everything.items() if value}


def _read_steps(steps: Json) -> Steps:
    return tuple(Nest(tuple(map(_read_span, s["spans"]))) if "spans" in s else _read_span(s) for s in steps)


def _read_span(span: Json) -> Span:
    choice = span["choice"]
    present = {key: value for key, value in _read(choice, _CHOICE).items() if value}
    tiles = tuple(Tiles(**_read(each, _TILES)) for each in choice.get("tiles") or ())
    bodies = tuple(map(_read_steps, choice.get("bodies") or ()))
    return Span(span["start"], span["stop"], Choice(**present, tiles=tiles, bodies=bodies))


def _written(value: object, keys: tuple[str, ...]) -> Json:
    return {key: getattr(value, key) for key in keys}


def _read(data: Json, keys: tuple[str, ...]) -> Json:
    return {key: _frozen(data.get(key)) for key in keys}


def _frozen(data: Json) -> Json:
    return tuple(map(_frozen, data)) if isinstance(data, list) else data
