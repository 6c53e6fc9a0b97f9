"""Files that can be worked out again, kept on disk under a digest of everything that they depend on."""

import hashlib
import mmap
import os
import shutil
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.files import atomic_path, cache_folder

_DEFAULT_LIMIT_GB = 50
# Room for a run's checkpoints. A share of the disk would switch the cache off on a large, busy one.
_DISK_LEFT_FREE = 5 * 2**30
_STALE_S = 7 * 86400
_SURVEY_EVERY_BYTES = 256 << 20
# A file this new could change again without its timestamps moving.
_SETTLED_NS = 2 * 10**9

# By cache folder: the bytes that may still be written before it is measured again.
_allowance: dict[Path, float] = {}


def digest(*parts: object) -> str:
    """Returns a hash of the parts: of their bytes or, if they are not bytes, of their repr."""
    total = hashlib.sha256()
    for part in parts:
        content = part if isinstance(part, bytes | memoryview | mmap.mmap) else repr(part).encode()
        total.update(hashlib.sha256(content).digest())
    return total.hexdigest()[:32]


def content_digest(paths: Sequence[Path]) -> str:
    """Returns a hash of the files' names and contents. They are read again only if one has been touched."""
    stats = [path.stat() for path in paths]
    stamps = [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats]
    # Version 0.2.0 may share this cache, and cannot read an entry with a checksum, so these have other names.
    memo = "digests", digest("checked", [str(path.resolve()) for path in paths], stamps)
    known = read_checked(memo)
    if known:
        return known.decode()
    parts = []
    for path, stat in zip(paths, stats, strict=True):
        with path.open("rb") as file:
            parts.append(digest(path.name, stat.st_size and mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))
    if time.time_ns() - max(stat.st_ctime_ns for stat in stats) > _SETTLED_NS:
        write_checked(memo, digest(parts).encode())
    return digest(parts)


def entry(*names: str) -> Path:
    """Returns an entry's path, and marks the entry as recently used."""
    path = cache_folder().joinpath("derived", *names)
    with suppress(OSError):
        os.utime(path)
    return path


def write_checked(names: Sequence[str], content: bytes) -> None:
    """Writes a small entry. Its checksum saves waiting for the disk, which can outlast working the entry out."""
    checked = content + _checksum(names, content)
    keep(entry(*names), len(checked), lambda scratch: scratch.write_bytes(checked))


def read_checked(names: Sequence[str]) -> bytes | None:
    """Returns what `write_checked` was given, or None if the entry is missing or damaged."""
    try:
        checked = entry(*names).read_bytes()
    except OSError:
        return None
    content = checked[:-4]
    return content if checked[-4:] == _checksum(names, content) else None


def _checksum(names: Sequence[str], content: bytes) -> bytes:
    return zlib.crc32(content, zlib.crc32("/".join(names).encode())).to_bytes(4, "little")


def keep(path: Path, size: int, write: Callable[[Path], object]) -> None:
    """Writes an entry if there is room. A cache that cannot be written costs only time, so that is no error.

    A crash or a bad disk may damage any entry, so `write` must include a checksum.
    """
    root = cache_folder() / "derived"
    with suppress(OSError):
        if _allowance.get(root, 0) < size:
            # Short of room, small entries stop asking: each survey lists the whole cache.
            if size < _SURVEY_EVERY_BYTES and _allowance.get(root) == -1:
                return
            room = _make_room(root, size)
            _allowance[root] = min(room, size + _SURVEY_EVERY_BYTES) if room >= size else -1
        if _allowance[root] >= size:
            _allowance[root] -= size
            with atomic_path(path, durable=False) as scratch:
                write(scratch)


def _make_room(root: Path, size: int) -> float:
    """Evicts old entries to make room for `size` bytes, and returns the room that there is.

    Only entries unused for a week go. Evicting fresher ones would rewrite every house on each pass over them.
    """
    try:
        limit = float(os.environ.get("HABITAT_SDB_CACHE_GB", _DEFAULT_LIMIT_GB)) * 2**30
    except ValueError as error:
        raise UserError("HABITAT_SDB_CACHE_GB must be a number of gigabytes.") from error
    root.mkdir(parents=True, exist_ok=True)
    held = []
    for folder, _, names in os.walk(root):
        for name in names:
            with suppress(FileNotFoundError):
                path = os.path.join(folder, name)
                stat = os.stat(path)
                held.append((stat.st_mtime, stat.st_size, path))
    room = min(limit - sum(length for _, length, _ in held), shutil.disk_usage(root).free - _DISK_LEFT_FREE)
    for used, length, path in sorted(held):
        if room >= size or time.time() - used < _STALE_S:
            break
        Path(path).unlink(missing_ok=True)
        room += length
    return room
