import json

import pytest
import torch

from habitat_sdb.configs.loading import load_config
from habitat_sdb.policies.envdrop.policy import EnvDrop
from habitat_sdb.policies.runtime.compiler import Compiler
from habitat_sdb.policies.speaker import training as module
from habitat_sdb.runs.log import read_log
from habitat_sdb.trainers.pretrained import open_trained, starting_model
from habitat_sdb.trainers.setup import open_splits
from tests.helpers import CPU


@pytest.fixture(scope="module")
def speaker_run(tmp_path_factory):
    from habitat_sdb.cli.main import main

    run = tmp_path_factory.mktemp("speaker") / "run"
    assert main(["train", "demo_speaker", "train.iterations=400", "--out", str(run)]) == 0
    return run


@pytest.fixture
def setting(speaker_run):
    config = load_config("demo", ["policy=envdrop", "sdb.hypotheses=0", "train.batch_size=4"])
    config, (training,), validation, env = open_splits(config)
    return (
        starting_model(config, env.assets.panoramas.width, None),
        open_trained("", str(speaker_run), config, CPU),
        env,
        training,
        validation,
    )


def test_the_speaker_names_the_goal_room_in_unseen_houses(setting):
    from habitat_sdb.data.generated.decor import ROOMS
    from habitat_sdb.data.generated.phrases import ROOM_NAMES

    _, speaker, env, _, validation = setting
    episodes = validation["val_unseen"][::5]

    def last_room(text):
        ending = text.lower().rstrip(" .")
        return next((room for room, name in ROOM_NAMES.items() if ending.endswith((name, ROOMS[room].furniture))), None)

    texts = module.describe(speaker, env, episodes)
    assert sum(
        last_room(text) == last_room(e.instruction) for text, e in zip(texts, episodes, strict=True)
    ) > 0.5 * len(texts)
    assert module.describe(speaker, env, episodes[:1]) == texts[:1]


def test_speaker_and_follower_share_one_mask_a_rollout(setting, monkeypatch):
    follower, speaker, env, training, validation = setting
    env.assets.panoramas.features(torch.tensor([0]))
    blanks, encode, tokens = {}, EnvDrop.encode_evidence, module.views_and_candidates

    def watch_follower(self, observation, history):
        evidence, _ = encode(self, observation, history)
        if "speaker" in blanks:
            blanks.setdefault("follower", evidence.tokens_BNH[:, :36, : follower.feature_width] == 0)
        return evidence, history

    def watch_speaker(observation, *rest):
        blanks.setdefault("speaker", observation.features_BVD[:8] == 0)
        blanks.setdefault("paths", [(e.scan, e.path) for e in env.episodes])
        return tokens(observation, *rest)

    monkeypatch.setattr(EnvDrop, "encode_evidence", watch_follower)
    monkeypatch.setattr(module, "views_and_candidates", watch_speaker)
    follower.policy.train()
    module.BackTranslation(speaker, validation["val_seen"])(follower, env, training[::200][:8], torch.arange(8))
    assert torch.equal(blanks["speaker"], blanks["follower"])
    first, second = blanks["speaker"].all(1).view(2, 4, -1)
    assert (first == first[0]).all() and (second == second[0]).all() and not torch.equal(first, second)
    assert first.float().mean().item() == pytest.approx(0.4, abs=0.1)
    assert {(e.scan, e.path) for e in validation["val_seen"]}.isdisjoint(blanks["paths"])


def test_back_translation_gives_the_same_losses_through_graphs(speaker_run, cli, tmp_path, monkeypatch):
    """The rate is too small to drop anything, yet the graphs hold it, and it changes between the two halves."""
    monkeypatch.setattr(Compiler, "backend", "aot_eager")
    monkeypatch.setattr("habitat_sdb.policies.layers.cpu_kernels.SUMMED_FROM_ELEMENTS", 0)
    settings = ["policy=envdrop", "sdb.hypotheses=0", "policy.feature_dropout=1e-9", "policy.dropout=1e-9"]
    settings += ["policy.max_steps=2", "train.batch_size=2", "train.iterations=2", "benchmark.validation_splits=[]"]
    logged = []
    for compiled in (False, True):
        more = [f"compile={compiled}", f"back_translation.speaker={speaker_run}", "--out", tmp_path / str(compiled)]
        status, _, err = cli("train", "demo", *settings, *more)
        assert status == 0 and "eagerly" not in err and ("Compiled" in err) == compiled
        logged.append([read_log(tmp_path / str(compiled))[0][key] for key in ("loss", "grad_norm")])
    assert logged[1] == pytest.approx(logged[0], rel=1e-3)


def test_back_translation_trains_from_the_command_line(speaker_run, trained_run, cli, refused, tmp_path):
    short = ["train.iterations=2", "eval.episodes=4", f"train.init={trained_run}"]
    assert cli("train", "demo", *short, f"back_translation.speaker={speaker_run}", "--out", tmp_path / "run")[0] == 0
    logged = json.loads((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[0])
    assert logged["teacher_loss"] < 2 and logged["generated_teacher_loss"] > 0
    assert "trainer=speaker" in refused(
        "train", "demo", f"back_translation.speaker={trained_run}", "--out", tmp_path / "a"
    )
    assert "does not navigate" in refused("eval", speaker_run)
    assert "another policy or size" in refused("train", "demo", "policy=envdrop", *short, "--out", tmp_path / "b")
