"""What the leaderboards' scorers need of a file. We read more forms than they do."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from habitat_sdb.common.errors import UserError, name_a_few
from habitat_sdb.common.files import read_records
from habitat_sdb.data.benchmarks.files import is_habitats
from habitat_sdb.data.episodes import Episode, has_goals
from habitat_sdb.data.predictions import Prediction, soon_description

LEADERBOARDS = {
    "r2r": "R2R's leaderboard is https://eval.ai/web/challenges/challenge-page/97.",
    "reverie": "REVERIE's test split is scored by e-mail; see https://github.com/YuankaiQi/REVERIE.",
    "soon": "SOON's leaderboard is https://eval.ai/web/challenges/challenge-page/1275.",
    "rxr": "RxR's leaderboard is https://ai.google.com/research/rxr/competition.",
}


def how_to_submit(dataset: str) -> str:
    """Returns a sentence that says where a benchmark's predictions go, or nothing if it has no leaderboard."""
    return LEADERBOARDS.get(dataset, "")


def form_problems(file: Path, layout: str) -> list[str]:
    """Returns each way in which the leaderboard would reject or misread a file that `read_predictions` accepts."""
    problems = list(_container_problems(file, layout))
    check = {"rxr": _rxr_problems, "soon": _soon_problems, "reverie": _reverie_problems}.get(layout, _r2r_problems)
    for entry in read_records(file, dict):
        problems += check(entry)
    return list(dict.fromkeys(problems))


def split_problems(dataset: str, annotations: Path, episodes: Sequence[Episode]) -> list[str]:
    """Returns why the leaderboard would score no form of predictions for these episodes rightly."""
    if dataset == "r2r" and is_habitats(annotations):
        return ["its episodes are VLN-CE's, put back on the graph, and not R2R's own"]
    if dataset != "soon" or has_goals(episodes):
        return []
    houses = defaultdict(set)
    for episode in episodes:
        houses[soon_description(episode)].add(episode.scan)
    if max(map(len, houses.values())) > 1:
        return ["this split's path ids do not begin with their descriptions' numbers, so use DUET's test_v2"]
    return []


def check_object_keys(file: Path, layout: str, converting: bool) -> None:
    """Refuses REVERIE's or SOON's predictions that seem to name their objects under a key that is not read."""
    entries = read_records(file, dict)
    bare = [entry for entry in entries if not _names_object(entry, layout)]
    unread = sorted({key for entry in bare for key in entry}.difference(Prediction.__struct_fields__))
    # A conversion drops every unread key. If no entry names an object, any of them may have held it.
    suspects = unread if converting and len(bare) == len(entries) else [key for key in unread if "obj" in key.lower()]
    if suspects:
        place = "`predObjId`" if layout == "reverie" else "`obj_heading` and `obj_elevation` in each walk"
        keys = name_a_few(f"`{key}`" for key in suspects)
        raise UserError(f"{file} has entries with {keys}, which is not read, and no object. Give objects as {place}.")


def _names_object(entry: dict[str, Any], layout: str) -> bool:
    if layout == "reverie":
        return "predObjId" in entry or "pred_objid" in entry
    walks = entry.get("trajectory") or []
    return isinstance(walks, dict) or any(isinstance(walk, dict) for walk in walks)


def _container_problems(file: Path, layout: str) -> Iterator[str]:
    if file.suffix.lower() == ".gz":
        yield "it is compressed"
        return
    content = file.read_bytes()
    if json.detect_encoding(content) != "utf-8":
        yield "it is not plain UTF-8 without a byte-order mark"
    elif content.lstrip().startswith(b"[") == (layout == "rxr"):
        yield "it is one JSON list, not JSON Lines" if layout == "rxr" else "it is JSON Lines, not one JSON list"


def _step_problems(steps: list[Any]) -> Iterator[str]:
    """Yields the problems of a walk for a scorer that takes the first item of each step as its viewpoint."""
    for step in steps:
        if not isinstance(step, list):
            yield "its steps are not lists of viewpoint, heading and elevation"
        elif not step or not isinstance(step[0], str):
            yield "some steps do not begin with a viewpoint"
        elif any(isinstance(item, str) and item != step[0] for item in step):
            yield "its steps are nested, and only the first viewpoint of each is read"


def _r2r_problems(entry: dict[str, Any]) -> Iterator[str]:
    if not isinstance(entry.get("instr_id"), str) or not isinstance(entry.get("trajectory"), list):
        yield "its entries lack `instr_id` as text or `trajectory` as a list"
    else:
        yield from _step_problems(entry["trajectory"])


def _reverie_problems(entry: dict[str, Any]) -> Iterator[str]:
    yield from _r2r_problems(entry)
    if "pred_objid" in entry and entry.get("predObjId") is None:
        yield "its objects are under `pred_objid`, not `predObjId`"
    elif "predObjId" not in entry:
        yield "some entries lack `predObjId`"
    elif isinstance(entry["predObjId"], float):
        yield "`predObjId` has a decimal point, and is compared as text"


def _soon_problems(entry: dict[str, Any]) -> Iterator[str]:
    if not isinstance(entry.get("instr_id"), int):
        yield "`instr_id` is not the description's number"
    walks = entry.get("trajectory")
    if not (isinstance(walks, list) and all(isinstance(walk, dict) for walk in walks)):
        yield "`trajectory` is not a list of walks, each with `path`, `obj_heading` and `obj_elevation`"
        return
    for walk in walks:
        yield from _step_problems(walk["path"])
        if any(walk[key] in (None, [None]) for key in ("obj_heading", "obj_elevation")):
            yield "some objects' angles are null"


def _rxr_problems(entry: dict[str, Any]) -> Iterator[str]:
    if not isinstance(entry.get("instruction_id"), int) or entry.get("path") is None:
        yield "its entries lack `instruction_id` as a number or `path`"
    elif not all(isinstance(step, str) for step in entry["path"]):
        yield "`path` is not a plain list of viewpoints"
