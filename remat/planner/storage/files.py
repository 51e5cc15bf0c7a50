"""Reading and writing plan files, with an error that says what is wrong with a bad one."""

from __future__ import annotations

import json
import os
from pathlib import Path

from remat._files import write_atomically
from remat.planner.storage import schema
from remat.planner.storage.documents import document_of, record_of
from remat.planner.storage.records import Record
from remat.planner.storage.schema import FORMAT, VERSION, Json

MOST_BYTES = 64 * 2**20


def save(record: Record, path: str | os.PathLike[str]) -> None:
    document = {"format": FORMAT, "version": VERSION, "checksum": None, **document_of(record)}
    document["checksum"] = schema.checksum(document)
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in document.items())
    write_atomically(path, "{\n" + ",\n".join(lines) + "\n}\n")


def load(path: str | os.PathLike[str]) -> Record:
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
        return record_of(schema.current(document))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is a damaged or edited plan: {error}. Plan again.") from None


def _read(path: Path) -> Json:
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
