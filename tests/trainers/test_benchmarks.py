"""REVERIE, SOON, RxR, augmented sets and pretraining, on the demo's houses."""

import json
import math

import h5py
import numpy as np
import pytest
import torch

from habitat_sdb.configs.data import DataConfig
from habitat_sdb.configs.loading import load_config
from habitat_sdb.data.benchmarks.splits import read_episodes
from habitat_sdb.data.folder import open_data
from habitat_sdb.envs.batched_env import BatchedEnv
from habitat_sdb.envs.scene_assets import open_assets
from habitat_sdb.envs.state import target_object, walk
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.trainers.feedback import ActionChoice
from habitat_sdb.trainers.learner import Learner
from tests.helpers import CPU, play, start, tiny_model

SHORT = ["train.iterations=2", "train.batch_size=3", "eval.episodes=12"]


def log(run, kind):
    return [row for row in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()) if row["kind"] == kind]


@pytest.mark.parametrize(("name", "test_split"), [("reverie", "test"), ("soon", "test_v2"), ("rxr", "test")])
def test_both_runners_and_the_scorer_agree(name, test_split, cli, tmp_path):
    for runner in ("batched", "habitat"):
        status, _, err = cli("train", f"demo_{name}", *SHORT, f"train.runner={runner}", "--out", tmp_path / runner)
        assert status == 0, err
    assert log(tmp_path / "habitat", "train")[0]["loss"] == pytest.approx(log(tmp_path / "batched", "train")[0]["loss"])
    reports = [
        json.loads(cli("eval", tmp_path / "batched", "--runner", r, "--json")[1]) for r in ("batched", "habitat")
    ]
    scoring = ["score", reports[0]["predictions"], "--dataset", f"demo_{name}", "--partial", "--json", "--split"]
    scored = json.loads(cli(*scoring, reports[0]["split"])[1])
    assert ("rgs" in scored) == (name != "rxr")
    for report in reports:
        assert {key: report[key] for key in scored} == pytest.approx(scored)
    scoring[1] = json.loads(cli("eval", tmp_path / "batched", SHORT[-1], "--split", test_split, "--json")[1])[
        "predictions"
    ]
    checked = json.loads(cli(*scoring, test_split)[1])
    assert test_split in checked.pop("annotations").rpartition("/")[2]
    assert checked == {"split": test_split, "episodes": 12}


@pytest.mark.parametrize("name", ["reverie", "soon"])
def test_grounding_is_learned_from_the_instruction(name, cli, tmp_path):
    settings = [
        "sdb.hypotheses=0",
        "train.iterations=220",
        "train.sample_weight=0",
        "train.batch_size=24",
        "eval.episodes=150",
    ]
    assert cli("train", f"demo_{name}", *settings, "--out", tmp_path)[0] == 0
    scores = json.loads(cli("eval", tmp_path, "--runner", "habitat", "eval.episodes=60", "--json")[1])
    # One of each room's three objects is sought.
    assert scores["sr"] > 0.3 and scores["rgs"] > 0.6 * scores["sr"]
    source = tmp_path if name == "soon" else scores["predictions"]
    assert cli("video", source, "--size", "320x180", "--fps", 2)[0] == 0


@pytest.mark.parametrize(("name", "columns", "width"), [("reverie", 1768, 768), ("soon", 3649, 2048)])
def test_stored_objects_are_read_in_their_published_layouts(name, columns, width, tmp_path):
    data, file = open_data(DataConfig(), "demo"), tmp_path / "objects.hdf5"
    episode = read_episodes(data, f"demo_{name}", "train")[0]
    found, values = data.boxes(name, episode.scan)[episode.path[-1]], np.random.default_rng(0).normal(size=(3, columns))
    with h5py.File(file, "w") as stored:
        dataset = stored.create_dataset(
            f"{episode.scan}_{data.house(episode.scan).viewpoints[episode.path[-1]]}", data=values
        )
        dataset.attrs["obj_ids"], dataset.attrs["directions"] = list(found), [box.direction for box in found.values()]
        dataset.attrs.update({"sizes": [(160, 240)] * 3} if name == "reverie" else {"bboxes": [(10, 20, 160, 320)] * 3})
    envs, states = [], []
    for objects in (file, name):
        vision = load_config(f"demo_{name}", [f"vision.objects={objects}"]).vision
        envs.append(env := BatchedEnv(open_assets(vision, data, [episode.scan], CPU)))
        state = start(env, [episode])
        assert target_object(state) == -1
        states.append(walk(env.graphs, state, torch.tensor([episode.path[1:]])))
    sensors = envs[0].observe(states[0]).sensors
    assert (sensors["object_features"][0].numpy() == values[:, :width].astype(np.float32)).all()
    assert sensors["object_boxes"][0, :, 2:].tolist() == [[0.5, 0.25]] * 3
    assert target_object(states[0]) == target_object(states[1]) >= 0
    assert envs[0].assets.objects.class_logits(states[0].node_B).shape == (1, 3, columns - width)


def test_the_object_named_is_the_favourite_where_the_agent_walks_back_to():
    data, config = open_data(DataConfig(), "demo"), load_config("demo_reverie")
    episodes = read_episodes(data, "demo_reverie", "val_seen")[:24]
    env = BatchedEnv(open_assets(config.vision, data, {episode.scan for episode in episodes}, CPU))
    model, favourite = tiny_model("policy.object_width=216", feature_width=216), {}

    places = []

    def wander(graphs, env, step_B, action_viewpoint_BA, logits_BA):
        places.append(zip(env.episode_B.tolist(), graphs.viewpoint_N[env.node_B].tolist(), strict=True))
        action_B = (action_viewpoint_BA >= 0).byte().argmax(1) * (step_B < 3)
        return ActionChoice(action_B, action_B, env.progress_B)

    played = play(model, env, episodes, wander)
    for here, step in zip(places, played, strict=True):
        favourite.update(zip(here, step.extras["object_logits"].argmax(1).tolist(), strict=True))
    assert played.objects == [favourite[row, trajectory[-1]] for row, trajectory in enumerate(played.trajectories)]
    assert any(trajectory[-1] in trajectory[:-1] for trajectory in played.trajectories)


def test_augmented_iterations_alternate_with_real_ones(cli, tmp_path, monkeypatch):
    sizes, step = [], Learner.step
    monkeypatch.setattr(
        Learner, "step", lambda s, episodes, *rest: sizes.append(len(episodes)) or step(s, episodes, *rest)
    )
    records = json.loads(open_data(DataConfig(), "demo").annotations("demo", "train").read_text())
    (file := tmp_path / "prevalent_aug.json").write_text(json.dumps(records[:5]))
    assert (
        cli("train", "demo", *SHORT, "train.iterations=4", f"benchmark.augmented={file}", "--out", tmp_path / "run")[0]
        == 0
    )
    assert sizes == [3 * len(records), 15] * 2


def test_each_pretraining_loss_falls_and_its_weights_start_fine_tuning(cli, tmp_path):
    settings = ["benchmark=demo_reverie", "benchmark.validation_splits=[val_unseen]", "eval.episodes=64"]
    settings += ["train.iterations=180", "train.validate_every=30"]
    # Single actions are the slowest to learn, and need all the iterations to themselves.
    for folder, tasks in (("actions", ["sap"]), ("pre", ["mlm", "mrc", "og"])):
        chosen = f"pretrain.tasks=[{','.join(tasks)}]"
        assert cli("train", "demo_pretrain", *settings, chosen, "--out", tmp_path / folder)[0] == 0
        first, *_, last = log(tmp_path / folder, "val_unseen")
        for task in tasks:
            assert last[f"{task}_loss"] < first[f"{task}_loss"] < math.inf, task
    pretrained = RunFolder(tmp_path / "pre").open()[0].tensors("policy/host.")
    for hypotheses, prefix in ((0, "policy/"), (3, "policy/host.")):
        run, start = (
            tmp_path / str(hypotheses),
            [f"train.init={tmp_path / 'pre'}", f"sdb.hypotheses={hypotheses}", "train.lr=0"],
        )
        assert cli("train", "demo_reverie", *SHORT, *start, "--out", run)[0] == 0
        torch.testing.assert_close(RunFolder(run).open()[0].tensors(prefix), pretrained, atol=0, rtol=0)


def test_lxmerts_cross_layers_and_word_predictor_go_into_both_branches(tmp_path):
    from transformers import LxmertConfig, LxmertForPreTraining

    sizes = [
        "trainer=pretrain",
        "pretrain.view_classes=2",
        "sdb.hypotheses=0",
        f"policy.bert={tmp_path / 'model_LXRT.pth'}",
    ]
    model = tiny_model(*sizes)
    config = LxmertConfig(
        vocab_size=model.tokenizer.vocabulary_size,
        hidden_size=16,
        num_attention_heads=2,
        intermediate_size=24,
        l_layers=1,
        x_layers=3,
        r_layers=1,
    )
    lxmert = LxmertForPreTraining(config).eval()
    torch.nn.init.normal_(lxmert.cls.predictions.bias)
    torch.save(
        {f"module.{k.replace('lxmert.', 'bert.')}": v for k, v in lxmert.state_dict().items()},
        tmp_path / "model_LXRT.pth",
    )
    model.policy.load_pretrained()
    theirs, ours = lxmert.lxmert.encoder.x_layers[1], model.policy
    for branch in ("local", "global"):
        encoder = ours.duet.get_submodule(f"{branch}_encoder")
        assert torch.equal(encoder.reading[1].layer.query.weight, theirs.visual_attention.att.query.weight)
        assert torch.equal(encoder.layers[1].feedforward.layer.expand.weight, theirs.visn_inter.dense.weight)
        assert torch.equal(
            ours.heads[f"{branch}_text"][1].attention.layer.output.weight, theirs.lang_self_att.output.dense.weight
        )
    assert torch.equal(ours.word_bias, lxmert.cls.predictions.bias)
