"""Reading typed JSON, and writing files whole or not at all."""

import gzip
import io
import json
import os
import re
import uuid
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import platformdirs

from habitat_sdb.common.errors import UserError

T = TypeVar("T")
PathLike = str | os.PathLike[str]

MAX_JSON_BYTES = 2 << 30
_CHUNK_BYTES = 1 << 24


def _read(path: Path) -> bytes:
    content = io.BytesIO()
    try:
        size = path.stat().st_size
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            # One read up to the limit would reserve that much memory, however small the file.
            while size <= MAX_JSON_BYTES and (chunk := file.read(_CHUNK_BYTES)):
                size = max(size, content.tell() + content.write(chunk))
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{path} is truncated or is not JSON ({error}). Copy or save it again.") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    if size > MAX_JSON_BYTES:
        raise UserError(f"{path} holds more than the limit of 2 GiB of JSON. Split it.")
    return content.getvalue()


def parse_json(content: bytes | str, schema: type[T], source: object) -> T:
    """Parses JSON and checks it against `schema`. Errors name `source`."""
    try:
        return msgspec.convert(json.loads(content), schema, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(f"{source} does not have the expected layout: {error}.") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{source} is truncated or is not JSON ({error}). Copy or save it again.") from error


def read_json(path: Path, schema: type[T]) -> T:
    """Reads a plain or gzipped JSON file, and checks it against `schema`."""
    return parse_json(_read(path), schema, path)


def read_text(path: Path) -> str:
    """Reads UTF-8, -16 or -32, with or without a byte-order mark."""
    content = _read(path)
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is truncated or is not JSON or other text ({error}). Save it as UTF-8.") from error


def read_records(path: Path, schema: type[T]) -> list[T]:
    """Reads a JSON list, or JSON Lines, and checks each record against `schema`."""
    text = read_text(path)
    if not re.match(r"\s*\{.*\}\s*(\n|$)", text):
        return parse_json(text, list[schema], path)  # type: ignore[valid-type]
    lines = enumerate(text.split("\n"), 1)
    return [parse_json(line, schema, f"{path}, line {number},") for number, line in lines if line.strip()]


@contextmanager
def atomic_path(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yields a scratch path, which replaces `path` once the block has filled it.

    If `durable`, the content reaches the disk before that.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".partial-{uuid.uuid4().hex[:8]}{path.suffix}")
    # safetensors writes private files whatever the umask, so an empty file shows what mode a new one should have.
    scratch.touch()
    mode = scratch.stat().st_mode
    scratch.unlink()
    try:
        yield scratch
        if scratch.stat().st_mode != mode:
            scratch.chmod(mode)
        if durable:
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    """Writes a file whole or not at all."""
    with atomic_path(path) as scratch:
        scratch.write_bytes(content)


def _write(path: Path, content: bytes) -> None:
    write_bytes(path, gzip.compress(content, mtime=0) if path.suffix == ".gz" else content)


def write_json(path: Path, value: Any) -> None:
    _write(path, msgspec.json.encode(value))


def write_json_lines(path: Path, values: Iterable[Any]) -> None:
    _write(path, msgspec.json.Encoder().encode_lines(values))


def cache_folder() -> Path:
    return Path(os.environ.get("HABITAT_SDB_CACHE") or platformdirs.user_cache_dir("habitat-sdb")).expanduser()


def can_write(folder: Path) -> bool:
    """Whether files could be made in a folder, which need not exist yet."""
    nearest = next(filter(os.path.exists, (folder.absolute(), *folder.absolute().parents)))
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)
