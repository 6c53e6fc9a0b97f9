"""An annotation file's records, in whichever of the published forms it is."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import msgspec

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.files import read_records
from habitat_sdb.configs.datasets import REGISTERED, layout_of
from habitat_sdb.data.benchmarks.r2r import PathRecord
from habitat_sdb.data.benchmarks.r2r_habitat import read_habitat_r2r
from habitat_sdb.data.benchmarks.records import Record
from habitat_sdb.data.benchmarks.reverie import ReverieRecord
from habitat_sdb.data.benchmarks.rxr import RxrRecord
from habitat_sdb.data.benchmarks.soon import SoonRecord
from habitat_sdb.data.folder import ADDED_EPISODES, DataFolder

# A file of this size is read a record at a time, since parsing it whole takes ten times its size in memory.
LARGE_BYTES = 16 << 20
_HEAD_BYTES = 1 << 16
_RECORDS: dict[str, type[Record]] = {"reverie": ReverieRecord, "soon": SoonRecord, "rxr": RxrRecord}
# These keys give away a benchmark that has other rules. Each has that benchmark's name, and its layout if it has one.
_MARKS = {
    "midstop": ("R2R-Back", None),
    "dialog_history": ("a dialogue benchmark (CVDN or NDH)", None),
    "dialog": ("a dialogue benchmark (CVDN or NDH)", None),
    "bboxes": ("SOON", "soon"),
    "objId": ("REVERIE", "reverie"),
    "annotator_id": ("RxR", "rxr"),
}
# Copies of RxR's files often drop `annotator_id`. No other benchmark has both of these.
_RXR_KEYS = {"instruction_id", "language"}
_READ_ERRORS = (OSError, EOFError, zlib.error)


def is_large(file: Path) -> bool:
    """Returns whether a file is too large to parse in one piece."""
    return file.stat().st_size >= LARGE_BYTES


def is_habitats(file: Path) -> bool:
    """Returns whether a file holds Habitat's episodes, which have positions in place of viewpoints."""
    return bool(re.match(r'\s*\{(?s:.*)"(episodes|instruction_vocab)"\s*:', _head(file)))


def is_sampled(file: Path) -> bool:
    """Returns whether `data add-scan` or `adapt` wrote a file. Theirs have R2R's layout under every benchmark."""
    return file.parent.match(str(ADDED_EPISODES)) or file.name.endswith(".paths.json")


def iter_records(data: DataFolder, dataset: str, file: Path, training: bool = False) -> Iterable[Record]:
    """Returns a file's records. Training may take paths from a benchmark that they could not be scored as."""
    layout = layout_of(dataset)
    if is_sampled(file):
        return read_records(file, PathRecord)
    schema = _RECORDS.get(layout, PathRecord)
    if dataset in REGISTERED:
        from habitat_sdb.data.benchmarks.registry import read_registered

        return _checked(read_registered(dataset, file), schema, f"{file}, as the plug-in {dataset} reads it")
    if is_habitats(file):
        if schema is not PathRecord:
            raise UserError(f"{file} holds Habitat's episodes, which are read only as R2R's. Use {layout}'s own file.")
        if _keys(file) >= _RXR_KEYS and not training:
            raise UserError(f"{file} holds RxR-CE's episodes, which are not R2R's. Read RxR's own guide file as rxr.")
        return read_habitat_r2r(file, data)
    _refuse_other_benchmarks(file, layout, training)
    return _checked(_streamed(file), schema, file) if is_large(file) else read_records(file, schema)


def _refuse_other_benchmarks(file: Path, layout: str, training: bool) -> None:
    keys = _keys(file)
    if layout in _RECORDS and any(key in keys and own == layout for key, (_, own) in _MARKS.items()):
        return
    for key, (benchmark, own_layout) in _MARKS.items():
        if key not in keys:
            continue
        if own_layout is None:
            raise UserError(
                f"{file} is a file of {benchmark}, as its `{key}` shows, and the rules of {layout} would score it "
                "wrongly. That benchmark is not built in; docs/benchmarks.md shows how to add one."
            )
        if not training:
            raise UserError(f"{file} is a file of {benchmark}, as its `{key}` shows. Read it as {own_layout}.")
    if training:
        return
    if layout != "rxr" and keys >= _RXR_KEYS:
        raise UserError(f"{file} is a file of RxR, as its `instruction_id` and `language` show. Read it as rxr.")
    # R4R has R2R's layout and rules, so its file misleads only under R2R's name.
    if layout == "r2r" and "first_path_id" in keys and file.name.startswith("R2R_"):
        raise UserError(f"{file} is a file of R4R, as its `first_path_id` shows. Rename it, and read it as r4r.")


def _keys(file: Path) -> set[str]:
    """Returns the keys that have a value near the start of a file."""
    return set(re.findall(r'"(\w+)"\s*:\s*(?!null|\s)', _head(file)))


def _open(file: Path) -> Any:
    return gzip.open(file) if file.suffix.lower() == ".gz" else file.open("rb")


def _head(file: Path) -> str:
    """Returns the start of a file's text. It is empty for a file that cannot be read, whose reader will say why."""
    try:
        with _open(file) as stream:
            start = stream.read(_HEAD_BYTES)
    except _READ_ERRORS:
        return ""
    return start.decode(json.detect_encoding(start), "replace")


def _streamed(file: Path) -> Iterator[Any]:
    """Yields the items of a JSON list, or the lines of JSON Lines, without holding the file in memory."""
    import ijson
    from tqdm import tqdm

    lines = _head(file).lstrip().startswith("{")
    try:
        with _open(file) as stream:
            text = io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]))
            # The parser reads only UTF-8 with no byte-order mark.
            in_utf8 = SimpleNamespace(read=lambda size: text.read(size).encode())
            items = ijson.items(in_utf8, "" if lines else "item", multiple_values=lines, use_float=True)
            yield from tqdm(items, f"Reading {file.name}", unit=" records", unit_scale=True, leave=False, disable=None)
    except (ijson.JSONError, UnicodeError, *_READ_ERRORS) as error:
        reason = str(error).partition("\n")[0]
        raise UserError(f"{file} is truncated or is not JSON ({reason}). Copy or save it again.") from error


def _checked(items: Iterable[Any], schema: type[Record], source: object) -> Iterator[Record]:
    for number, item in enumerate(items, 1):
        try:
            yield msgspec.convert(item, schema, strict=False)
        except msgspec.ValidationError as error:
            raise UserError(f"{source}, record {number}, does not have the expected layout: {error}.") from error
