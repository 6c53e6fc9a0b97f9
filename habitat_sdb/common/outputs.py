"""Giving results their files, so that none replaces another result or a file of the user's."""

import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from habitat_sdb import __version__
from habitat_sdb.common.disk_cache import digest
from habitat_sdb.common.errors import UserError
from habitat_sdb.common.files import can_write, read_json, write_bytes


class Provenance(msgspec.Struct, kw_only=True):
    """What made a result."""

    request: dict[str, Any]  # the settings, and digests of the data
    source: dict[str, Any]  # what may move on under the same request, such as a run's checkpoint
    notes: dict[str, Any] = {}  # recorded, but no part of what tells two results apart
    interim: bool = False  # a trainer's, which its next one may replace
    version: str = __version__
    content: str = ""  # a digest of the result's main file


def tag_of(*parts: object) -> str:
    return digest(msgspec.json.encode(parts, order="sorted"))[:6]


class ResultFiles:
    """The files of one result. `files` gives them for a name, with the main one first and the provenance last."""

    def __init__(self, name: str, files: Callable[[str], Sequence[Path]]) -> None:
        self.name = name
        self.files = files(name)
        self.path = self.files[0]
        self._files_named = files
        self._earlier: ResultFiles | None = None

    def provenance(self) -> Provenance | None:
        """Returns the record of what made the main file, or None if it is not ours or has been edited."""
        with suppress(UserError, OSError):
            recorded = read_json(self.files[-1], Provenance)
            if recorded.content == self._content():
                return recorded
        return None

    def tagged(self, tag: str) -> "ResultFiles":
        return ResultFiles(f"{self.name}.{tag}", self._files_named)

    def for_request(self, made: Provenance) -> "ResultFiles":
        """Returns these files or, if they hold the result of another request, ones named after this request."""
        held = self.provenance()
        return self.tagged(tag_of(made.request)) if held and held.request != made.request else self

    def holds(self, made: Provenance) -> bool:
        """Whether the result that is here was made in just this way."""
        held = self.provenance()
        return bool(held and (held.request, held.source, held.version) == (made.request, made.source, made.version))

    def clear_for(self, made: Provenance) -> None:
        """Renames whatever else is here after its content. `record` then names it, or drops it if it is a mere copy."""
        present = [file for file in self.files if file.exists()]
        held = self.provenance()
        # A GPU and a CPU round differently, so one's result serves for the other's but never replaces it.
        repeated = held and self.holds(made) and held.notes.get("device") == made.notes.get("device")
        if not present or repeated or (held and held.interim and made.interim):
            return
        kept = self.tagged(f"earlier-{digest(*(file.read_bytes() for file in present))[:6]}")
        for file, target in zip(self.files, kept.files, strict=True):
            if file in present:
                file.replace(target)
        self._earlier = kept

    def record(self, made: Provenance) -> None:
        """Writes the provenance. Call it once the other files are written."""
        complete = msgspec.structs.replace(made, content=self._content())
        write_bytes(self.files[-1], msgspec.json.format(msgspec.json.encode(complete)))
        if self._earlier and self._repeats(self._earlier, complete):
            for file in self._earlier.files:
                file.unlink(missing_ok=True)
        elif self._earlier:
            print(f"The earlier {self.path.name} is now {self._earlier.path}", file=sys.stderr)
        self._earlier = None

    def _repeats(self, earlier: "ResultFiles", made: Provenance) -> bool:
        """Whether an earlier result is this one again, made in the same way by another version or copied here."""
        held = earlier.provenance()
        if held:
            before, now = ((own.content, own.request, own.source, own.notes.get("device")) for own in (held, made))
            return before == now
        pairs = [(old, new) for old, new in zip(earlier.files, self.files, strict=True) if old.exists()]
        return all(new.exists() and old.read_bytes() == new.read_bytes() for old, new in pairs)

    def _content(self) -> str:
        return digest(self.path.read_bytes())


def check_output(option: str, path: Path, is_earlier_output: Callable[[Path], object]) -> None:
    """Refuses an output that cannot be written, or that would replace anything but an earlier one of its kind."""
    check_writable(option, [path.parent])
    if path.exists() and path.stat().st_size:
        with suppress(UserError, OSError, ValueError):
            if is_earlier_output(path):
                return
        raise UserError(f"{option} would overwrite {path}, which this command did not write. Name another.")


def check_writable(option: str, folders: Iterable[Path]) -> None:
    """Refuses a folder in which no file can be made. `option` is the flag that chooses it."""
    for folder in folders:
        if not can_write(folder):
            raise UserError(f"Cannot write in {folder}. Choose another {option}.")
