import json
import math
from itertools import pairwise
from pathlib import Path

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient

import habitat_sdb
from habitat_sdb.configs.data import DataConfig
from habitat_sdb.data.folder import open_data
from tests.small_runs import BRIEF, contents


def test_python_and_the_command_line_give_the_same_run_and_scores(small_run, small_data, cli):
    overrides = dict(word.split("=") for word in BRIEF) | {"benchmark.validation_splits": ["val_unseen"]}
    run = habitat_sdb.train("demo", overrides | {"train.validate_every": 1}, out="mine", data=small_data)
    result = habitat_sdb.evaluate(run)
    printed = json.loads(cli("eval", small_run, "--json")[1])
    assert result.scores == {key: printed[key] for key in result.scores}
    assert result.predictions.read_bytes() == Path(printed["predictions"]).read_bytes()
    assert np.mean([row["ne"] for row in result.episodes]) == pytest.approx(result.scores["ne"])
    submitted = {row["instr_id"]: row["trajectory"] for row in json.loads(result.predictions.read_text())}
    assert all(row["trajectory"] == [step[0] for step in submitted[row["instr_id"]]] for row in result.episodes)
    assert habitat_sdb.score(result.predictions, "demo", "val_unseen", data=small_data).episodes == result.episodes


def test_a_typed_instruction_is_followed_as_the_same_episode_is_in_an_evaluation(trained_run, tmp_path):
    data = open_data(DataConfig(), "demo")
    records = json.loads(data.annotations("demo", "val_unseen").read_text())
    headings = {str(record["path_id"]): record["heading"] for record in records}
    rows = habitat_sdb.evaluate(trained_run, {"eval.episodes": 4}, out=tmp_path).episodes
    assert any(row["sr"] for row in rows)
    for row in rows:
        heading_deg = math.degrees(headings[row["instr_id"].partition("_")[0]])
        where = {"scan": row["scan"], "start": row["trajectory"][0], "heading_deg": heading_deg}
        route = habitat_sdb.navigate(trained_run, row["instruction"], **where, video=False, out=tmp_path)
        assert (route.trajectory, route.length_m) == (row["trajectory"], pytest.approx(row["tl"]))


def test_navigate_picks_a_start_and_names_the_words_that_it_cannot_read(small_run, cli):
    command = "navigate", small_run, "Go to the zeppelin", "--scan=demo24", "--no-video", "--json"
    _, out, err = cli(*command)
    route = json.loads(out)
    house = open_data(DataConfig(), "demo").house("demo24")
    assert all(house.joined_NN[hop] for hop in pairwise(map(house.index.get, route["trajectory"])))
    assert f"Started at {route['trajectory'][0]}" in err and "'zeppelin'" in err
    written = Path(route["maps"][0]).stat().st_mtime_ns
    assert cli(*command)[1] == out and Path(route["maps"][0]).stat().st_mtime_ns == written


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["Go.", "--scan=demo240"], "Did you mean demo24"),
        (["Go.", "--scan=demo24", "--start=hall"], "demo24.floor1.png"),
        (["Go.", "--scan=demo24", "--start=demo24_0"], "several viewpoints"),
        (["  ", "--scan=demo24"], "1 to 10,000 characters"),
        (["Go.", "--scan=demo24", "--heading=nan"], "degrees"),
    ],
)
def test_navigate_refuses_mistakes(words, message, small_run, refused):
    assert message in refused("navigate", small_run, *words)


def test_a_map_never_replaces_a_picture_of_the_users(small_run, tmp_path, refused):
    (out := tmp_path / "out").mkdir()
    habitat_sdb.sheet(habitat_sdb.panorama("demo", "demo24", "demo24_00")).save(out / "demo24.floor1.png")
    before = contents(out)
    assert "would overwrite" in refused("navigate", small_run, "Go.", "--scan=demo24", "--out", out)
    assert contents(out) == before


def test_a_panorama_is_the_scene_rendered_at_that_viewpoint(small_run):
    data = open_data(DataConfig(), "demo")
    views = habitat_sdb.panorama(small_run, "demo24", "demo24_03", {"vision.width": 48, "vision.height": 48})
    rendered = habitat_sdb.render(data.scene("demo", "demo24"), data.house("demo24").position_N3[3], size=48)
    assert views.shape == (36, 48, 48, 3) and np.abs(views.astype(int) - rendered).mean() < 1 < views.std()


def test_the_notebook_runs_and_shows_pictures_and_video(tmp_path):
    notebook = nbformat.read(Path(__file__).parents[2] / "examples" / "tour.ipynb", 4)
    notebook.cells[1].source += f"\noverrides = {[*BRIEF, 'eval.episodes=4', 'policy.max_steps=2']}"
    notebook.cells[1].source += "\nvideo_format = dict(size=(320, 180), fps=1)"
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    shown = [output.data for cell in notebook.cells for output in cell.get("outputs", []) if "data" in output]
    assert sum("image/png" in data for data in shown) == 2
    assert sum("<video" in data.get("text/html", "") for data in shown) == 2
