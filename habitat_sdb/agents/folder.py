"""The folder of one agent's results. Each finished episode is written to it at once. Nothing here imports Habitat."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock, Timeout

from habitat_sdb.common.errors import UserError, name_a_few
from habitat_sdb.common.files import read_json, write_bytes
from habitat_sdb.common.outputs import check_writable
from habitat_sdb.configs.loading import changed_keys
from habitat_sdb.data.episodes import PredictedObject
from habitat_sdb.policies.runtime.decisions import Decision
from habitat_sdb.runs.folder import RunFolder

_OWNER = "agent.json"
_RESULTS = ("config.yaml", "checkpoints/*", "predictions/*", "traces/*", "provenance/*", "episodes/*", "videos/*")


class EpisodeRecord(msgspec.Struct, omit_defaults=True):
    """What an agent did in one episode. One that failed holds a single stop."""

    instr_id: str
    inputs: dict[str, str]  # Digests of the episode, and of any pictures or features that the agent read.
    decisions: list[Decision]
    predicted_object: PredictedObject | None = None
    measures: dict[str, float | None] = {}  # JSON stores a value that is not finite as null.
    cut_off: bool = False
    blocked: int = 0  # The actions that named no candidate, and so left the agent in place.
    error: str | None = None
    traceback: str | None = None


class Journal:
    """A split's records, one a line. A later record of an episode stands in for a failed one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.records: dict[str, EpisodeRecord] = {}
        content = path.read_bytes() if path.exists() else b""
        # A process that was killed may have left half a line.
        self._whole_bytes = content.rfind(b"\n") + 1
        for number, line in enumerate(content[: self._whole_bytes].splitlines(), 1):
            try:
                record = msgspec.json.decode(line, type=EpisodeRecord) if line.strip() else None
            except msgspec.DecodeError as error:
                raise UserError(f"Line {number} of {path} is damaged. Delete it to run its episode again.") from error
            if record:
                self.records[record.instr_id] = record

    @property
    def finished(self) -> dict[str, EpisodeRecord]:
        return {instr_id: record for instr_id, record in self.records.items() if record.error is None}

    @contextmanager
    def appending(self) -> Iterator[None]:
        self.path.parent.mkdir(exist_ok=True)
        with self.path.open("ab") as self._file:
            self._file.truncate(self._whole_bytes)
            yield
            os.fsync(self._file.fileno())

    def add(self, record: EpisodeRecord) -> None:
        self._file.write(msgspec.json.encode(record) + b"\n")
        self._file.flush()
        self.records[record.instr_id] = record


class AgentFolder(RunFolder):
    """It keeps predictions and videos as a run's folder does."""

    def journal(self, name: str) -> Journal:
        return Journal(self.path / "episodes" / f"{name}.jsonl")

    @contextmanager
    def held_for(self, owner: dict[str, Any]) -> Iterator[None]:
        """Locks the folder, and refuses it if it holds results of any other agent or settings."""
        check_writable("--out", [self.path])
        if not is_agent_folder(self.path):
            found = next((path for pattern in _RESULTS for path in self.path.glob(pattern)), None)
            if found:
                raise UserError(f"{self.path} already holds {found.relative_to(self.path)}. Choose another --out.")
        self.path.mkdir(parents=True, exist_ok=True)
        with ExitStack() as held:
            try:
                held.enter_context(FileLock(self.path / ".lock", blocking=False))
            except Timeout as error:
                raise UserError(f"Another process is working in {self.path}. Choose another --out.") from error
            if is_agent_folder(self.path):
                self._check_owner(owner)
            write_bytes(self.path / _OWNER, msgspec.json.format(msgspec.json.encode(owner)))
            yield

    def _check_owner(self, owner: dict[str, Any]) -> None:
        earlier = read_json(self.path / _OWNER, dict[str, Any])
        if "agent" not in earlier:
            raise UserError(f"{self.path} holds an {_OWNER} that this command did not write. Choose another --out.")
        changed = changed_keys(earlier, msgspec.json.decode(msgspec.json.encode(owner)))
        if changed and any(Journal(path).finished for path in self.path.glob("episodes/*.jsonl")):
            raise UserError(
                f"{self.path} holds results that differ from these in {name_a_few(changed)}. "
                "Undo that change to resume, or choose another --out."
            )


def is_agent_folder(path: Path) -> bool:
    return (path / _OWNER).is_file()


def predictions_in(path: Path, split: str | None = None) -> Path:
    """Returns an agent's fullest predictions of a split, or of the split last evaluated. Any other path is kept."""
    if not is_agent_folder(path):
        return path
    folder = AgentFolder(path)
    files = sorted(path.glob("predictions/[!.]*.json"), key=lambda file: file.stat().st_mtime_ns, reverse=True)
    provenances = {file: folder.predictions(file.stem).provenance() for file in files if ".earlier-" not in file.name}
    notes = {file: provenance.notes for file, provenance in provenances.items() if provenance}
    split = split or next((own["split"] for own in notes.values()), None)
    fitting = [file for file, own in notes.items() if Path(own["split"]).name == Path(str(split)).name]
    if not fitting:
        raise UserError(f"{path} has no predictions of {split or 'any split'}. Finish `eval --agent` on it first.")
    return max(fitting, key=lambda file: notes[file]["episodes"])


def settings_of(file: Path) -> dict[str, Any] | None:
    """Returns the settings that made a predictions file, if it lies in an agent's folder."""
    output = RunFolder.result_of(file) if is_agent_folder(file.resolve().parent.parent) else None
    provenance = output.provenance() if output else None
    return provenance.notes["config"] if provenance else None
