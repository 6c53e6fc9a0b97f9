"""What a federated study shows beside its means."""

import pytest

from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.studies.controls import GLOBAL_MODEL, OTHER_MODEL, evaluate_controls, lenders
from habitat_sdb.studies.design import Arm, Study
from habitat_sdb.studies.statistics import estimates
from habitat_sdb.studies.trials import EpisodeScores, Outcome
from habitat_sdb.trainers.evaluation import evaluate, open_env
from habitat_sdb.trainers.results import evaluate_run


def episodes(errors):
    """House number n has n + 1 episodes, which all end this far from their goals."""
    return [
        EpisodeScores(f"house{n}", f"{n} {path}", {"ne": error, "sr": float(error < 3)})
        for n, error in enumerate(errors)
        for path in range(n + 1)
    ]


def outcome(errors, **controls):
    return Outcome({"val_seen": episodes(errors), "val_unseen": episodes([1])}, "", "", False, {}, **controls)


def test_the_worst_tenth_the_shares_and_the_controls_are_worked_out_by_house():
    study = Study("", ["sr", "ne"], [Arm("base", ""), Arm("ours", "")], splits=["val_seen"])
    base = outcome([9, 7, 5, *[1] * 8])
    ours = outcome([2, 2, 5, 6, *[1] * 7], controls={OTHER_MODEL: episodes([4] * 11)})
    found = {(e.arm, e.split.removeprefix("val_seen, "), e.metric): e for e in estimates(study, [[base], [ours]])}
    worst = found["ours", "worst tenth of houses", "ne"]
    assert (worst.mean, worst.difference) == (5.5, 5.5 - 8)
    for metric in study.metrics:
        assert found["ours", "% of houses improved", metric].mean == pytest.approx(100 * 2 / 11)
        assert found["ours", "% of houses worsened", metric].mean == pytest.approx(100 * 1 / 11)
    other = found["ours", OTHER_MODEL, "sr"]
    assert (other.mean, other.difference) == pytest.approx((0, 100 * (66 - 3 - 4) / 66))
    assert ("ours", "val_unseen", "sr") in found and ("base", OTHER_MODEL, "sr") not in found


def test_houses_that_are_no_clients_stay_out_of_the_tables_of_houses_and_controls():
    study = Study("", ["ne"], [Arm("base", ""), Arm("ours", "")], splits=["val_seen"])
    base = outcome([9, 6, 20], clients=["house0", "house1"])
    ours = outcome([3, 3, 20], clients=["house0", "house1"], controls={GLOBAL_MODEL: episodes([9, 6, 20])})
    found = {e.split.removeprefix("val_seen, "): e for e in estimates(study, [[base], [ours]]) if e.arm == "ours"}
    assert found["val_seen"].difference == -12 / 6 and found[GLOBAL_MODEL].difference == -12 / 3
    assert found["worst tenth of houses"].mean == 3 and found["% of houses improved"].mean == 100


def test_a_house_borrows_the_model_of_a_neighbour_in_size():
    sizes = {"a": 500, "b": 10, "c": 20, "d": 400, "e": 900}
    assert lenders(sizes) == {"b": "c", "c": "b", "d": "a", "a": "d", "e": "a"}


def test_the_recipe_leaves_the_global_model_alone_and_the_controls_use_the_right_weights(small_run, cli, tmp_path):
    settings = ["federated.clients=[demo00,demo01]", "federated.local_epochs=0.01", "train.lr=0.05", "eval.episodes=24"]
    settings += [f"train.init={small_run}", "policy.max_steps=3", "benchmark.validation_splits=[val_seen]"]
    assert cli("train", "demo_personalise", *settings, "--out", tmp_path / "own")[0] == 0
    checkpoint, model, own = evaluate_run(RunFolder(tmp_path / "own"), "val_seen")
    controls = dict(evaluate_controls(checkpoint, model.config, own))
    env = open_env(model.config, own.data, own.episodes)
    start = RunFolder(small_run).checkpoint().model(model.config, env.graphs.device)
    assert controls[GLOBAL_MODEL].traces == evaluate(start, env, own.episodes).traces

    model.enter("demo01")
    borrowed = evaluate(model._replace(personal=None), env, own.episodes[:1])
    (name,) = borrowed.traces
    assert own.episodes[0].scan == "demo00"
    assert controls[OTHER_MODEL].traces[name] == borrowed.traces[name] != own.traces[name]
