"""`eval --agent`, and `habitat_sdb.evaluate` with an agent."""

import json
import signal
import sys
import threading
from pathlib import Path

import habitat
import numpy as np
import pytest

import habitat_sdb
from habitat_sdb import CheckpointAgent, UserError
from habitat_sdb.agents.evaluation import evaluate_agent
from habitat_sdb.common.preemption import Preempted
from habitat_sdb.configs.loading import load_config
from habitat_sdb.data.benchmarks.splits import load_split
from habitat_sdb.data.folder import open_data
from tests.small_runs import write_data

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def own_imports(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture(scope="module")
def config(own_cache):
    return load_config("demo", {"eval.episodes": 8})


def episodes_of(config):
    data = open_data(config.data, config.benchmark.name)
    return data, {episode.instr_id: episode for episode in load_split(data, config.benchmark, "val_unseen")}


def oracle(config, before_episode=lambda observations: None):
    """Returns a class of agent that walks the reference path by viewpoint ids, and names the target object."""
    data, episodes = episodes_of(config)

    class Oracle(habitat.Agent):
        def reset(self):
            self.hops = 0

        def act(self, observations):
            if not self.hops:
                before_episode(observations)
            self.hops += 1
            episode = episodes[observations["episode_id"]]
            assert observations["instruction_text"] == episode.instruction
            if self.hops < len(episode.path):
                viewpoint = data.house(episode.scan).viewpoints[episode.path[self.hops]]
                return {"action": viewpoint, "thought": f"hop {self.hops}"}
            wanted = episode.target.object_ids if episode.target else ()
            return next((seen.action for seen in observations["objects"] if seen.object_id in wanted), "stop")

    return Oracle


def test_a_random_agent_makes_a_valid_r2r_submission_without_scenes(real_root, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    agent = f"{EXAMPLES / 'random_agent.py'}:RandomAgent"
    command = ["eval", "duet_r2r", "--agent", agent, "--split=test", "--out=mine", "--data", real_root]
    status, out, _ = cli(*command, "eval.episodes=40", "--json")
    report = json.loads(out)
    assert status == 0 and (report["episodes"], report["failed"], report["pictures"]) == (40, 0, None)
    scored = cli("score", report["predictions"], "--dataset=r2r", "--split=test", "--partial", "--data", real_root)
    assert scored[0] == 0 and "40 of 4,173" in scored[1]


def test_jobs_run_at_once_and_an_error_loses_only_its_episode(config):
    together = threading.Barrier(4, timeout=60)
    begun = []
    broken = {"24000_0"}
    config = config.with_changes({"habitat": {"task": {"measurements": {"steps": {"type": "NumStepsMeasure"}}}}})

    def before_episode(observations):
        begun.append(observations["episode_id"])
        if len(begun) <= 4:
            together.wait()
        assert len(observations["candidate_rgb"]) == len(observations["candidates"])
        if observations["episode_id"] in broken:
            raise TimeoutError("no\nanswer")

    result = evaluate_agent(oracle(config, before_episode), config, "out", jobs=4)
    assert result.failures == {"24000_0": "TimeoutError: no answer"} and "failed in 1 episode" in result.notes[-1]
    assert result.scores["spl"] == pytest.approx(7 / 8) and result.episode_scores["24000_0"]["tl"] == 0
    assert len(json.loads(result.predictions.read_text())) == 8 and result.by_house["per_house"][0]["tl"] == 0
    assert result.scores["num_steps"] == pytest.approx(np.mean([len(e.path) for e in result.episodes[1:]]))
    assert [decision.thought for decision in result.traces[result.episodes[1].instr_id]][:2] == ["hop 1", "hop 2"]

    broken.clear()
    again = evaluate_agent(oracle(config, before_episode), config, "out", jobs=4)
    assert begun[8:] == ["24000_0"] and again.scores["spl"] == pytest.approx(1) and not again.failures
    assert [file.name for file in Path("out/predictions").iterdir()] == ["val_unseen.sample8.json"]


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_stopped_evaluation_resumes_without_repeating_an_episode(jobs, config):
    begun = []

    def before_episode(observations):
        begun.append(observations["episode_id"])
        if len(begun) == 3:
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(Preempted, match="episodes kept"):
        evaluate_agent(oracle(config, before_episode), config, "out", jobs=jobs)
    kept = len(begun)
    with open("out/episodes/val_unseen.jsonl", "a") as journal:
        journal.write('{"instr_id": "240')
    larger = config.with_changes({"eval.episodes": 16})
    result = evaluate_agent(oracle(config, before_episode), larger, "out", jobs=jobs)
    assert 3 <= kept == result.resumed < 8 and len(begun) == len(set(begun)) == 16 and result.scores["sr"] == 1


def test_results_of_other_agents_settings_or_data_are_never_mixed(config, tmp_path):
    class Fixed(habitat.Agent):
        def __init__(self, action=0, api_key="first"):
            self.action = action
            self.api_key = api_key
            self.settings = {"headers": {"Authorization": api_key}}

        def reset(self):
            pass

        def act(self, observations):
            return self.action

    config = config.with_changes({"data.roots": [str(write_data(tmp_path / "data", 0))]})
    first = evaluate_agent(Fixed(), config, "out")
    assert evaluate_agent(Fixed(api_key="second"), config, "out").resumed == len(first.episodes)
    with pytest.raises(UserError, match="argument action"):
        evaluate_agent(Fixed(1), config, "out")
    with pytest.raises(UserError, match=r"vision\.blank"):
        evaluate_agent(Fixed(), config.with_changes({"vision.blank": True}), "out")
    annotations = tmp_path / "data" / "datasets" / "demo" / "DEMO_val_unseen.json"
    annotations.write_text(annotations.read_text().replace("the", "a"))
    with pytest.raises(UserError, match="data has changed"):
        evaluate_agent(Fixed(), config, "out")
    with pytest.raises(UserError, match="Give its class"):
        evaluate_agent(Fixed(), config, "other", jobs=2)


def test_an_agent_that_never_stops_is_cut_off_and_an_edited_one_is_refused(cli, refused, small_run):
    source = "class Agent:\n def reset(self): pass\n def act(self, observations): print('hm'); return 1\n"
    Path("walker.py").write_text(source)
    command = ["eval", "demo", "eval.episodes=2", "--agent=walker:Agent"]
    report = json.loads(cli(*command, "--out=out", "--json")[1])
    assert report["cut_off"] == 2
    assert [len(entry["trajectory"]) for entry in json.loads(Path(report["predictions"]).read_text())] == [101, 101]
    assert "already holds" in refused(*command, "--out", small_run)
    Path("walker.py").write_text(source + "# edited\n")
    assert "agent.code" in refused(*command, "--out=out")
    assert "max_episode_steps" in refused(*command, "--out=new", "policy.max_steps=3")
    assert "Did you mean Agent" in refused(*command[:-1], "--agent=walker:agent", "--out=new")


def test_an_invalid_action_is_the_agents_failure_but_a_missing_scene_ends_the_evaluation(real_root):
    class Careless(habitat.Agent):
        looks = False

        def reset(self):
            pass

        def act(self, observations):
            try:
                return observations["rgb"] if self.looks else 1.5
            except Exception:
                return 0

    config = load_config("duet_r2r", {"eval.episodes": 2, "data.roots": [str(real_root)], "data.scenes": "none"})
    failures = evaluate_agent(Careless, config, "out").failures
    assert len(failures) == 2 and all("not 1.5" in error for error in failures.values())
    Careless.looks = True
    with pytest.raises(UserError, match=r"\.glb is not in none"):
        evaluate_agent(Careless, config, "out", jobs=2)


def test_an_action_past_the_last_candidate_is_counted():
    class OffByOne(habitat.Agent):
        def reset(self):
            self.actions = [0, 16]

        def act(self, observations):
            return self.actions.pop()

    result = habitat_sdb.evaluate(OffByOne, {"eval.episodes": 2}, experiment="demo")
    assert any(note.startswith("2 actions named no candidate") for note in result.notes)


def test_objects_can_be_named_and_candidates_pictures_face_them():
    config = load_config("demo_reverie", {"eval.episodes": 4})

    def before_episode(observations):
        panorama = observations["panorama"].astype(int)
        for place, picture in zip(observations["candidates"], observations["candidate_rgb"], strict=True):
            nearest = np.abs(panorama - picture).mean((1, 2, 3)).argmin()
            turns.append((nearest - observations["candidate_view"][place.action - 1] + 1) % 12)
        assert len(observations["object_rgb"]) == len(observations["objects"])

    turns = []
    result = evaluate_agent(oracle(config, before_episode), config, "out")
    assert result.scores["rgs"] == 1 and not result.failures and np.median(turns) == 1 and max(turns) <= 2
    assert all(entry["predObjId"] is not None for entry in json.loads(result.predictions.read_text()))


def test_a_checkpoint_walks_as_an_agent_just_as_it_does_as_a_run(small_run, small_data):
    as_run = habitat_sdb.evaluate(small_run)
    agent = CheckpointAgent.load(small_run)
    as_agent = habitat_sdb.evaluate(agent, experiment="demo", out="agent", data=small_data)
    assert as_agent.predictions.read_text() == as_run.predictions.read_text() and as_agent.scores == as_run.scores


def test_video_and_report_take_an_agents_folder(config, cli):
    result = evaluate_agent(oracle(config), config.with_changes({"eval.episodes": 1}), "out")
    assert cli("video", "out", "--size=320x180", "--fps=1")[0] == 0
    assert [video.stem for video in Path("out/videos").glob("*.mp4")] == [result.episodes[0].instr_id]
    assert cli("report", "out")[0] == 0 and "hop 1" in Path("report.html").read_text()
