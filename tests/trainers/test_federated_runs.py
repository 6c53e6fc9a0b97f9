import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from habitat_sdb.cli.main import main
from habitat_sdb.configs.federated import STRATEGIES
from habitat_sdb.configs.loading import load_config
from habitat_sdb.data.episodes import Episode
from habitat_sdb.envs.metrics import SCORE_KEYS, mean_scores, summarise_by_house
from habitat_sdb.runs.checkpoint import Checkpoint
from habitat_sdb.runs.clients import ClientState, ClientStore, read_client
from habitat_sdb.trainers.federated.simulation import SimulatedClients
from tests.helpers import stored_weights
from tests.small_runs import write_data
from tests.trainers.test_central import logged

FEW = ["federated.clients=[demo00,demo01,demo02,demo03]", "federated.participation=0.5", "federated.local_epochs=0.2"]
SEVEN_ROUNDS = ["federated.rounds=7", "federated.target_loss=0", "federated.validate_every=7"]
SHORT_FIT = "federated.w_max_steps=3"
FEW += [SHORT_FIT]
FEW_WITHOUT_W = [setting for setting in FEW if setting != SHORT_FIT]


@pytest.fixture(scope="module")
def federated_run(tmp_path_factory):
    run = tmp_path_factory.mktemp("federated") / "run"
    assert main(["train", "demo_pfednavi", *SEVEN_ROUNDS, "--out", str(run)]) == 0
    return run


def evaluated(cli, run, *options):
    status, out, err = cli("eval", run, *options, "--json")
    assert status == 0, err
    result = json.loads(out)
    with open(result["predictions"]) as file:
        return result, json.load(file)


def test_a_federation_beats_a_random_walk(federated_run):
    assert logged(federated_run, "val_seen")[-1]["sr"] > 0.5 and logged(federated_run, "val_unseen")[-1]["sr"] > 0.4


def test_p7_houses_and_episodes_are_averaged_apart():
    episodes = [Episode(str(number), scan, "", 0, (0,)) for number, scan in enumerate("abbb")]
    rows = {e.instr_id: dict.fromkeys(SCORE_KEYS, float(e.scan == "a")) for e in episodes}
    summary = summarise_by_house(episodes, rows)
    assert (summary["house_mean"]["sr"], summary["house_spread"]["sr"], mean_scores([*rows.values()])["sr"]) == (
        0.5,
        0.5,
        0.25,
    )


def test_p7_both_runners_pick_each_houses_own_model(federated_run, cli):
    options = ["--split", "val_seen", "eval.episodes=72"]
    (batched, trajectories), (_, habitat_trajectories) = (
        evaluated(cli, federated_run, *options, "--runner", r) for r in ("batched", "habitat")
    )
    assert (
        trajectories == habitat_trajectories and 0 < len(batched["personal_houses"]) < len(batched["per_house"]) == 24
    )
    assert evaluated(cli, federated_run, "--split", "val_seen")[0]["sr"] == logged(federated_run, "val_seen")[-1]["sr"]


def test_p8_only_a_houses_own_results_depend_on_its_state(federated_run, cli, tmp_path):
    run = shutil.copytree(federated_run, tmp_path / "run")
    for path in (run / "checkpoints" / "clients").iterdir():
        save_file(
            {name: torch.randn_like(tensor) for name, tensor in load_file(path).items()}, path, {"participations": "1"}
        )
    assert evaluated(cli, run, "eval.episodes=60")[1] == evaluated(cli, federated_run, "eval.episodes=60")[1]
    spoilt, sound = (evaluated(cli, folder, "--split", "val_seen")[0] for folder in (run, federated_run))
    changed = [
        ours["house"] for ours, theirs in zip(spoilt["per_house"], sound["per_house"], strict=True) if ours != theirs
    ]
    assert changed == sound["personal_houses"]


def test_one_house_is_exported_alone(federated_run, cli, refused, tmp_path):
    whole, _ = evaluated(cli, federated_run, "--split", "val_seen")
    house, other = whole["personal_houses"][:2]
    assert cli("export", federated_run, "--house", house, "--out", tmp_path / "own")[0] == 0
    assert not any(other.encode() in path.read_bytes() for path in (tmp_path / "own").rglob("*.*"))
    rows = [
        {row["house"]: row for row in r["per_house"]}
        for r in (whole, evaluated(cli, tmp_path / "own", "--split", "val_seen")[0])
    ]
    assert rows[0][house] == rows[1][house] and rows[0] != rows[1]
    assert "no model of demo30's own" in refused("export", federated_run, "--house", "demo30", "--out", tmp_path / "x")


def test_a_video_uses_the_personal_model(federated_run):
    from habitat_sdb.reports.recording import trace_of_model
    from habitat_sdb.runs.folder import RunFolder
    from habitat_sdb.trainers.results import evaluate_run

    _, model, result = evaluate_run(RunFolder(federated_run), "val_seen")
    episodes = [episode for episode in result.episodes if episode.scan in model.personal.houses][::16]
    assert [trace_of_model("", model, result.data, e).trajectory for e in episodes] == [
        result.predictions.trajectories[e.instr_id] for e in episodes
    ]


def test_p9_the_log_times_every_stage_and_admits_an_unreached_target(federated_run, cli):
    row = logged(federated_run, "round")[-1]
    stages = row["stage_seconds"]
    assert min(stages.values()) > 0 and stages["total"] == pytest.approx(sum(stages.values()) / 2)
    assert row["bytes_up"] == row["bytes_down"] > 0 and any("alpha" in client for client in row["clients"])
    again = cli("train", "demo_pfednavi", *SEVEN_ROUNDS, "--out", federated_run)
    assert "federated.target_loss=0 was not reached" in again[1]


@pytest.mark.parametrize("method", STRATEGIES.built_in)
def test_p10_four_rounds_equal_two_a_stop_and_two_more_on_disk(method, cli, tmp_path):
    data = write_data(tmp_path / "data", 0, ["demo00", "demo01", "demo02", "demo03"])
    command = ["train", "demo_pfednavi", f"--data={data}", "eval.episodes=4", f"federated.method={method}"]
    command += FEW if method.startswith("pfednavi") else FEW_WITHOUT_W
    command += ["train.batch_size=1", "policy.max_steps=3", "benchmark.validation_splits=[val_unseen]"]
    command += ["federated.ala_sample=0.2", "federated.ala_max_passes=2"] if method == "fedala" else []
    command += ["federated.finetune_epochs=0.1"] if method == "fedvln_finetune" else []
    status, _, err = cli(*command, "federated.rounds=4", "--out", tmp_path / "whole")
    assert status == 0 and ("low scores in unseen houses" in err) == (method in ("fedper", "alone"))
    for rounds in (2, 4):
        cli(*command, f"federated.rounds={rounds}", "federated.memory_gb=0", "--out", tmp_path / "parts")
    torch.testing.assert_close(stored_weights(tmp_path / "parts"), stored_weights(tmp_path / "whole"), atol=0, rtol=0)
    personal = Checkpoint.open(tmp_path / "parts" / "checkpoints" / "latest.safetensors").progress.personal
    assert bool(personal) == (method not in ("fedvln", "fedprox"))


def test_p11_the_presets_hold_the_papers_settings():
    ours = load_config("pfednavi_r2r")
    theirs = load_config("fedvln_r2r")
    assert (
        ours.federated.server_lr == theirs.federated.server_lr == 1
        and load_config("fedvln_original_r2r").federated.server_lr == 2
    )
    assert (ours.federated.local_epochs, ours.train.batch_size, ours.train.lr, ours.train.teacher_weight) == (
        5,
        64,
        1e-4,
        0.2,
    )
    assert ours.policy.tokenizer == "google-bert/bert-base-uncased"


def test_empty_small_and_diverged_houses_are_named(cli, tmp_path):
    settings = ["federated.clients=[demo00,demo30]", "federated.rounds=1", "eval.episodes=2", "train.batch_size=300"]
    status, _, err = cli("train", "demo_pfednavi", *settings, "train.lr=1e38", "--out", tmp_path)
    assert status == 1 and "Every update was dropped" in err
    notes = [(note["houses"], note["problem"][:8]) for note in logged(tmp_path, "note")]
    assert notes == [(["demo30"], "no train"), (["demo00"], "fewer ep"), (["demo00"], "the loss")]
    assert not (tmp_path / "checkpoints" / "latest.safetensors").exists()


def test_a_global_model_that_is_not_finite_is_never_saved(cli, tmp_path):
    settings = [*FEW_WITHOUT_W, "eval.episodes=2", "federated.rounds=1", "federated.server_lr=1e300"]
    status, _, err = cli("train", "demo_fedvln", *settings, "--out", tmp_path)
    assert status == 1 and "not finite" in err and not (tmp_path / "checkpoints" / "latest.safetensors").exists()


def test_duet_with_sdb_federates_from_a_central_checkpoint(trained_run, cli, tmp_path):
    settings = ["trainer=federated", *FEW, "federated.rounds=3", f"train.init={trained_run}", "train.lr=1e-5"]
    assert cli("train", "demo", *settings, "eval.episodes=40", "--out", tmp_path)[0] == 0
    assert logged(tmp_path, "val_unseen")[-1]["sr"] > 0.6
    assert any(
        "sdb_selection" in client.get("alpha", {}) for row in logged(tmp_path, "round") for client in row["clients"]
    )


def test_memory_stays_within_the_budget_however_many_clients(tmp_path):
    store = ClientStore(tmp_path, {}, budget_bytes=10_000)
    for round in (1, 2):
        for client in range(61):
            store.put(str(client), ClientState(round, {"w": torch.full((1000,), float(client))}, {}, {}), str(round))
            assert sum(state.nbytes for state in store._cache.values()) <= 10_000
        store.commit()
    assert [store.get(str(client)).weights["w"][0] for client in range(61)] == list(range(61))
    assert len(store.write_all()) == len(list(tmp_path.iterdir())) == 61


def test_a_crash_between_checkpoints_leaves_the_last_one_whole(tmp_path):
    store = ClientStore(tmp_path, {}, budget_bytes=0)
    store.put("a", ClientState(1, {"w": torch.ones(2)}, {}, {}), "1")
    store.commit()
    listed = store.write_all()
    store.on_checkpoint_saved()
    store.put("a", ClientState(2, {"w": torch.zeros(2)}, {}, {}), "2")
    assert store.write_all() == listed
    store.commit()
    assert ClientStore(tmp_path, listed, 0).get("a").weights["w"].tolist() == [1, 1]


def optimiser_steps(cli, run, *settings, rounds):
    """Two clients take one step each a round. Returns each one's count of steps for the projection and the critic."""
    command = ["train", "demo_pfednavi", *settings, "federated.clients=[demo00,demo01]", "federated.participation=1"]
    command += ["federated.local_epochs=0.001", "train.batch_size=2", "policy.max_steps=2"]
    command += [] if "federated.method=fedvln" in settings else ["federated.w_max_steps=1"]
    command += ["benchmark.validation_splits=[]"]
    assert cli(*command, f"federated.rounds={rounds}", "--out", run)[0] == 0
    states = [read_client(run / "checkpoints" / "clients", f"demo0{n}.{rounds}.safetensors") for n in (0, 1)]
    return [[int(s.optimiser[f"{name}.weight/step"]) for s in states] for name in ("projection", "critic.0")]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (["federated.method=fedvln"], [[2, 2], [2, 2]]),
        (["federated.method=fedvln", "protocol=paper"], [[3, 4], [3, 4]]),
        (["protocol=paper"], [[3, 4], [2, 2]]),
    ],
)
def test_p10_the_papers_protocol_passes_on_the_optimiser_state_of_all_that_is_sent(settings, expected, cli, tmp_path):
    optimiser_steps(cli, tmp_path, *settings, rounds=1)
    assert optimiser_steps(cli, tmp_path, *settings, rounds=2) == expected


def test_p10_a_run_that_began_with_private_optimisers_keeps_them(cli, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(SimulatedClients, "shares_optimiser", lambda *_: False)
        optimiser_steps(cli, tmp_path, "protocol=paper", rounds=1)
    assert optimiser_steps(cli, tmp_path, "protocol=paper", rounds=2) == [[2, 2], [2, 2]]
    assert "shared_optimiser: false" in (tmp_path / "config.yaml").read_text()


def test_a_methods_settings_are_refused_with_any_other(refused):
    assert "without federated.method=fedprox" in refused("train", "demo_fedvln", "federated.prox_mu=1")
    assert "without federated.method=fedper or fedala" in refused("train", "demo_pfednavi", "federated.head=[text]")
