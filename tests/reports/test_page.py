"""The page on trained runs and on a user's own agent, in headless Chromium."""

import base64
import colorsys
import io
import json
import re
import shutil
from collections import Counter

import imageio_ffmpeg
import pytest
from PIL import Image, ImageColor

import habitat_sdb
from habitat_sdb.cli.main import main
from habitat_sdb.configs.data import BenchmarkConfig, DataConfig
from habitat_sdb.data.benchmarks.splits import load_split
from habitat_sdb.data.folder import open_data
from habitat_sdb.drawing.canvas import AGENT, OTHER_AGENT
from habitat_sdb.reports.page import writing
from habitat_sdb.reports.page.agents import COLOURS
from habitat_sdb.reports.page.charts import learning_curves
from habitat_sdb.reports.page.summaries import houses, personal_gain
from tests.reports.scripted import csv_rows, overflows, saved, table_of

FIGURES = ["learning", "spcr", "routes", "steps", "clients", "layers", "houses"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, own_cache):
    """A folder with NavGPT-2 + SDB, a federation of two houses, and the report on both."""
    folder = tmp_path_factory.mktemp("runs")
    short = ["train.batch_size=8", "eval.episodes=48", "train.sample_weight=0"]
    thinker = ["policy=navgpt2", "train.iterations=3", "eval.thoughts=true", "benchmark.validation_splits=[val_unseen]"]
    habitat_sdb.train("demo", [*short, *thinker], out=folder / "thinker")
    federated = ["rounds=3", "participation=1", "clients=[demo00,demo01]", "local_epochs=1"]
    habitat_sdb.train("demo_pfednavi", [*short, *(f"federated.{key}" for key in federated)], out=folder / "homes")
    arguments = [folder / "thinker", folder / "homes", "--out", folder / "r.html", "--figures", folder / "figures"]
    assert main(["report", *map(str, arguments)]) == 0
    return folder


@pytest.fixture
def page(opened, runs):
    return opened(runs / "r.html")


def scored(cli, run, split, tmp_path):
    """Returns `score`'s rows for a run's predictions, by episode."""
    file = next((run / "predictions").glob(f"{split}*"))
    cli("score", file, "--dataset", "demo", "--split", split, "--partial", "--per-episode", tmp_path / "each.json")
    return {row["instr_id"]: row for row in json.loads((tmp_path / "each.json").read_text())}


def test_scores_and_filters_agree_with_the_scorer(page, runs, cli, tmp_path):
    thinker, homes = (
        [row["sr"] for row in scored(cli, runs / run, "val_unseen", tmp_path).values()] for run in ("thinker", "homes")
    )
    head, *rows = csv_rows(saved(page, "#scores", "CSV"))
    assert [row[head.index("SR (%) ↑")] for row in rows if row[1]] == [
        f"{100 * sum(own) / 48:.1f}" for own in (thinker, homes)
    ]
    disagreements = sum(map(float.__ne__, thinker, homes))
    for choice, count in (("success of homes", sum(homes)), ("disagreement on success", disagreements)):
        page.select_option("#show", label=choice)
        assert len(table_of(page, "#list")) == count > 0


def test_it_says_what_each_run_is_and_how_they_differ(page):
    about = dict(table_of(page, "#runs"))
    assert "navgpt2 with SDB (K = 3), trained for 3 iterations" in about["thinker"]
    assert "envdrop without SDB, federated by pfednavi for 3 rounds, in generated demo houses" in about["homes"]
    settings = {key: values for key, *values in table_of(page, "#settings")}
    assert settings["sdb.hypotheses"] == ["3", "0"] and settings["trainer"] == ["central", "federated"]
    assert not {"train.batch_size", "train.iterations", "federated.rounds"} & settings.keys()


def test_both_runs_and_the_controls_fit_a_laptop_with_their_pictures(page):
    page.click("nav >> text=Episodes")
    for part in ("#search", "#next", "#map svg", ".walk >> nth=0", ".walk >> nth=1"):
        box = page.locator(part).bounding_box()
        assert 0 <= box["y"] < box["y"] + box["height"] <= 680, part
    assert page.eval_on_selector("#walks", "walks => walks.scrollHeight <= walks.clientHeight")
    assert page.eval_on_selector(".panorama img", "picture => picture.decode().then(() => picture.naturalWidth)") == 640
    assert page.locator("#map image").count() and "confidence" in page.inner_text(".hypotheses")


def test_a_federation_has_a_sortable_table_of_houses_whose_episodes_open(page, runs, cli, tmp_path):
    head, *rows = csv_rows(saved(page, "#houses-1", "CSV"))
    houses = {row[0]: dict(zip(head, row, strict=True)) for row in rows}
    own = scored(cli, runs / "homes", "val_seen", tmp_path)
    # The exported global model is scored apart from the report.
    habitat_sdb.export(runs / "homes", out=tmp_path / "global")
    shared = habitat_sdb.evaluate(tmp_path / "global", split="val_seen").episodes
    last_round = [row for row in map(json.loads, (runs / "homes" / "metrics.jsonl").open()) if row["kind"] == "round"][
        -1
    ]
    assert list(houses) == ["demo00", "demo01"]
    for client in last_round["clients"]:
        house = houses[client["house"]]
        here = [row for row in shared if row["scan"] == client["house"]]
        assert house["Visits"] == "3" and house["Personalised layers"] == ", ".join(client["fused"]).replace("_", " ")
        assert house["Global SPL (%) ↑"] == f"{100 * sum(row['spl'] for row in here) / len(here):.1f}"
        assert house["Own SPL (%) ↑"] == f"{100 * sum(own[row['instr_id']]['spl'] for row in here) / len(here):.1f}"

    for order in (["demo00", "demo01"], ["demo01", "demo00"]):
        page.locator("#houses-1 thead button").first.press("Enter")
        assert [row[0] for row in table_of(page, "#houses-1")] == order
    page.click("#houses-1 >> text=demo01")
    page.wait_for_selector("#episode-name >> text=demo01")
    assert page.locator(".walk h3").all_inner_texts() == ["own model", "global model"]
    assert len(table_of(page, "#list")) == int(houses["demo01"]["Validation episodes"])


@pytest.fixture
def gathered(monkeypatch, cli):
    """Runs `report` without drawing, and returns its comparison and its federations."""
    given = []
    monkeypatch.setattr(writing.Report, "__init__", lambda self, *arguments: given.append(arguments[:2]))
    monkeypatch.setattr(writing.Report, "write", lambda *_: None)

    def gather(*arguments):
        assert cli("report", *arguments)[0] == 0
        return given[-1]

    return gather


def test_a_curve_is_drawn_once_and_never_as_a_controls(gathered, trained_run, tmp_path):
    def drawn(*arguments):
        comparison, _ = gathered(*arguments, "eval.episodes=2")
        figure = learning_curves(comparison.agents, comparison.split).draw(9)
        return [text.get_text() for text in figure.legends[0].texts], [a.get_color() for a in figure.axes[0].lines]

    run = shutil.copytree(trained_run, tmp_path / "sighted")
    assert drawn(run, "vision.blank=true") == (["sighted"], [COLOURS[1]])
    (blank,) = run.glob("predictions/*blank.sample2.json")
    assert drawn(blank) == (["sighted"], [COLOURS[1]])
    assert drawn(blank, run) == (["sighted", "the checkpoint reported"], [COLOURS[1]] * 2)


def test_houses_without_a_model_of_their_own_are_told_apart(gathered, tmp_path):
    federated = ["rounds=1", "participation=0.1", "local_epochs=0.01"]
    settings = ["eval.episodes=24", "benchmark.validation_splits=[val_seen]", *(f"federated.{k}" for k in federated)]
    habitat_sdb.train("demo_pfednavi", [*settings, "train.batch_size=2"], out=tmp_path / "few")
    _, (federation,) = gathered(tmp_path / "few", "--split", "val_seen", "eval.episodes=12")
    training = load_split(open_data(DataConfig(), "demo"), BenchmarkConfig(name="demo"), "train")
    listed = {row.cells[0]: int(row.cells[2]) for row in houses(federation, 1).rows}
    assert listed == Counter(episode.scan for episode in training)

    _, (federation,) = gathered(tmp_path / "few", "--split", "val_seen")
    served = federation.in_houses.agents[0]
    own = [e for e in federation.in_houses.episodes if e.scan in federation.personal_houses]
    table = personal_gain(federation, 1)
    counts = [(row.cells[0].split(" (")[0], int(row.cells[1])) for row in table.rows if row.cells[1]]
    assert f"{len(federation.personal_houses)} of 24" in table.note and 0 < len(own) < 24
    assert counts[::3] == [("own models", len(own)), ("own or global model", 24)]
    assert counts[2] == ("gain over the global model", len(own))
    assert {scan for scan, name in served.names_by_house.items() if name == "own model"} == {e.scan for e in own}


def test_files_are_sampled_like_runs_and_their_splits_are_named(gathered, trained_run, refused, tmp_path):
    data = open_data(DataConfig(), "demo")
    for split in ("val_seen", "val_unseen"):
        episodes = load_split(data, BenchmarkConfig(name="demo"), split)
        walks = [{"instr_id": e.instr_id, "trajectory": [[data.house(e.scan).viewpoints[e.path[0]]]]} for e in episodes]
        (tmp_path / f"{split}.json").write_text(json.dumps(walks))
    seen = tmp_path / "val_seen.json"
    unseen = tmp_path / "val_unseen.json"
    run, file = gathered(shutil.copytree(trained_run, tmp_path / "run"), unseen, "eval.episodes=3")[0].agents
    assert list(file.scores) == list(run.scores) and len(file.traces) == 3
    assert len(gathered(unseen, "benchmark=demo", "eval.episodes=3")[0].episodes) == 3

    assert f"{seen} is of val_seen; {unseen} is of val_unseen" in refused("report", seen, unseen, "benchmark=demo")
    assert f"{seen} is of val_seen" in refused("report", seen, "benchmark=demo", "--split", "val_unseen")
    assert all("benchmark=demo" in refused(command, seen) for command in ("report", "video"))


def test_two_runs_have_the_same_hues_on_the_page_and_in_a_video():
    for pair in zip(COLOURS, (AGENT, OTHER_AGENT), strict=False):
        on_page, in_video = (colorsys.rgb_to_hsv(*ImageColor.getrgb(colour))[0] for colour in pair)
        assert on_page == pytest.approx(in_video, abs=0.05)


def test_every_figure_is_shown_saved_and_legible_on_a_phone(page, runs):
    assert (
        page.eval_on_selector_all(
            "figure", "all => all.filter(f => f.querySelector('img').naturalWidth).map(f => f.id)"
        )
        == FIGURES
    )
    assert all((runs / "figures" / f"{name}.{kind}").stat().st_size for name in FIGURES for kind in ("pdf", "png"))
    # Matplotlib leaves each label in an SVG file as a comment.
    learning, layers = (
        re.findall("<!-- (.*) -->", saved(page, name, "SVG").decode()) for name in ("#learning", "#layers")
    )
    assert {"SPL (%) ↑ on val_unseen", "Imitation loss ↓", "iteration", "round"} <= set(learning)
    assert {"demo00", "demo01"} <= set(layers) and any(label.endswith("(always)") for label in layers)
    assert Image.open(io.BytesIO(saved(page, "#routes", "PNG"))).width > 1000

    assert not overflows(page)
    page.wait_for_selector("#learning img")
    for name in FIGURES:
        shown = "async picture => (await picture.decode(), [picture.currentSrc, picture.width])"
        address, pixels = page.eval_on_selector(f"#{name} img", shown)
        points = float(re.search(r'width="([\d.]+)pt"', base64.b64decode(address.split(",")[1]).decode())[1])
        assert 9 * pixels / points > 10, f"the 9-point text of {name} is too small"


def test_an_agents_folder_shows_its_thoughts_objects_and_errors(cli, opened, tmp_path):
    data = open_data(DataConfig(), "demo_reverie")
    episodes = {e.instr_id: e for e in load_split(data, BenchmarkConfig(name="demo_reverie"), "val_unseen")}
    first = next(iter(episodes))

    class Finder:
        def reset(self):
            self.hops = 0

        def act(self, observations):
            episode = episodes[observations["episode_id"]]
            if episode.instr_id != first:
                raise RuntimeError("<quota> exceeded")
            self.hops += 1
            if self.hops < len(episode.path):
                return {"action": data.house(episode.scan).viewpoints[episode.path[self.hops]], "thought": "<i>On</i>"}
            return next(seen.action for seen in observations["objects"] if seen.object_id in episode.target.object_ids)

    from habitat_sdb.agents.evaluation import evaluate_agent

    result = evaluate_agent(Finder, habitat_sdb.load_config("demo_reverie", {"eval.episodes": 2}), tmp_path / "finder")
    assert cli("report", tmp_path / "finder", "--out", tmp_path / "r.html")[0] == 0
    page = opened(tmp_path / "r.html", f"#episode={first}")
    assert "Finder" in page.inner_text("#runs") and "RGS (%) ↑" in page.inner_text("#scores")
    assert page.inner_text(".thought") == "<i>On</i>"
    assert f"names object {episodes[first].target.object_ids[0]}, right object" in page.inner_text(".outcome")
    page.select_option("#show", label="the agent raised an error")
    assert "<quota> exceeded" in page.inner_text(".error") and "raises an error" in page.inner_text(".action")

    (failed,) = result.failures
    assert (
        cli("video", tmp_path / "finder", "--episode", failed, "--size", "320x180", "--fps", "1", "--out", tmp_path)[0]
        == 0
    )
    assert imageio_ffmpeg.count_frames_and_secs(next(tmp_path.glob(f"{failed}*.mp4")))[0] == 3
