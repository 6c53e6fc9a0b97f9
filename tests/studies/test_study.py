import csv
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from scipy import stats

from habitat_sdb.common import preemption
from habitat_sdb.configs.data import DataConfig
from habitat_sdb.configs.loading import STUDIES, load_config, names_in
from habitat_sdb.data.folder import open_data
from habitat_sdb.reports.escaping import latex
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.studies.design import (
    arm_config,
    backbone_config,
    check_arms,
    is_comparable,
    load_study,
)
from habitat_sdb.studies.jobs import run_in_parallel
from habitat_sdb.studies.statistics import paired_interval
from habitat_sdb.studies.trials import Trial
from tests.small_runs import BRIEF, write_data

SHORT = [
    "train.iterations=2",
    "train.batch_size=2",
    "eval.episodes=12",
    "federated.rounds=1",
    "federated.local_epochs=0.02",
]
FEW_CLIENTS = ["federated.clients=[demo00,demo01]", "federated.participation=1", "federated.finetune_epochs=0.02"]


def rows_of(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


@pytest.mark.parametrize("name", names_in(STUDIES))
def test_every_arm_has_a_config_of_its_own_and_sdbs_arms_train_alike(name):
    # This scale also loads each arm's experiment at the paper's size.
    study = load_study(name)
    configs = [arm_config(study, arm, "stand_ins", 0, []) for arm in study.arms]
    assert len({(arm.group, repr(config)) for arm, config in zip(study.arms, configs, strict=True)}) == len(configs)
    check_arms(study, configs, {})
    if name.startswith("sdb_") and name != "sdb_pfednavi":
        assert len({config.train.batch_size for config in configs}) == 1
        assert all(config.train.objective == "dagger" and config.train.sample_weight for config in configs)
        backbone = backbone_config(study, study.arms[-1], "stand_ins", 0, [])
        assert backbone.policy.name == configs[-1].policy.name
        assert backbone.benchmark == configs[-1].benchmark
        assert not backbone.sdb.hypotheses


def test_the_interval_is_scipys_over_paths_or_seeds_alone_and_a_paths_instructions_count_once():
    rng = np.random.default_rng(0)
    paths = list(map(str, range(300)))
    ones = np.ones(300)
    by_path = rng.normal(1, 5, 300)
    by_seed = rng.normal(1, 5, 3)
    over_paths = paired_interval(np.tile(by_path, (2, 1)), paths, ones)
    assert over_paths == pytest.approx(tuple(stats.ttest_1samp(by_path, 0).confidence_interval()))
    over_seeds = paired_interval(np.outer(by_seed, ones), paths, ones)
    assert over_seeds == pytest.approx(tuple(stats.ttest_1samp(by_seed, 0).confidence_interval()))
    assert paired_interval(np.tile(by_path, (2, 3)), paths * 3, np.ones(900)) == pytest.approx(over_paths)
    assert paired_interval(by_path[None], paths, ones) is None


def test_an_interval_stays_within_what_is_possible_and_needs_some_spread():
    paths = ["a", "b", "c"]
    assert paired_interval(np.array([[100.0, 100, 0], [-100, 0, -100]]), paths, np.ones(3), 100) == (-100, 100)
    assert paired_interval(np.zeros((2, 3)), paths, np.ones(3), 100) is None


def coverage(seeds, seed_sd, path_sd, repeats):
    """The share of intervals that hold the true difference, for successes on 100 paths of three instructions each."""
    rng = np.random.default_rng(0)
    paths = np.repeat(np.arange(100), 3)
    covered = 0
    for _ in range(repeats):
        ease = rng.normal(0, 1, 100)[paths]
        ours, theirs = (
            gain + ease + rng.normal(0, path_sd, 100)[paths] + rng.normal(0, seed_sd, (seeds, 1))
            > rng.normal(size=(seeds, 300))
            for gain in (0.2, 0)
        )
        low, high = paired_interval(1.0 * ours - theirs, paths, np.ones(300))
        covered += low <= stats.norm.cdf(0.2 / np.sqrt(2 + seed_sd**2 + path_sd**2)) - 0.5 <= high
    return covered / repeats


@pytest.mark.parametrize(("seeds", "seed_sd", "path_sd"), [(3, 0.5, 0), (2, 0.3, 0.3), (10, 0, 1.5)])
def test_the_interval_covers_the_truth_as_often_as_it_says(seeds, seed_sd, path_sd):
    assert 0.93 < coverage(seeds, seed_sd, path_sd, 500) < 0.995


def test_only_the_papers_data_pictures_and_protocol_are_comparable():
    paper = ["protocol=paper", "vision.source=skybox"]
    changes = [[], ["protocol=corrected"], ["vision.source=mesh"], ["vision.houses=stand_ins"]]
    assert [is_comparable(load_config("duet_r2r", paper + change), "paper") for change in changes] == [
        True,
        False,
        False,
        False,
    ]


def test_a_study_resumes_from_hydra_and_jobs_and_reports_what_eval_does(cli, tmp_path):
    job = ["name=sdb_table2", "scale=demo", f"out={tmp_path}", f"settings={json.dumps(SHORT)}", "arm=0,1"]
    subprocess.run([sys.executable, "-m", "habitat_sdb.study", "--multirun", *job], cwd=tmp_path, check=True)
    done = {path: path.stat().st_mtime_ns for path in tmp_path.glob("runs/*/outcome.json")}
    status, out, _ = cli("study", "sdb_table2", *SHORT, "--scale", "demo", "--seeds", 2, "--jobs", 2, "--out", tmp_path)
    assert status == 0 and len(done) == 2 and all(path.stat().st_mtime_ns == time for path, time in done.items())
    assert (
        "paper (not comparable) | 13.94 | 3.31 | 72 | 60" in out
        and r"$\pm$" in (tmp_path / "sdb_table2.tex").read_text()
    )

    lengths = {"0": [], "3": []}
    assert len(list(tmp_path.glob("runs/*"))) == 6  # Each seed's arms share one backbone.
    for run in (path.parent for path in tmp_path.glob("runs/*/outcome.json")):
        lengths[str(load_config(run / "config.yaml").sdb.hypotheses)].append(
            json.loads(cli("eval", run, "--json")[1])["tl"]
        )
    row = next(
        r
        for r in rows_of(tmp_path / "sdb_table2.csv")
        if (r["arm"], r["split"], r["metric"]) == ("DUET + SDB", "val_unseen", "tl")
    )
    expected = np.mean(lengths["3"]), np.std(lengths["3"], ddof=1), np.mean(lengths["3"]) - np.mean(lengths["0"])
    assert [float(row[key]) for key in ("mean", "sd", "difference")] == pytest.approx(expected)


def test_a_users_study_keeps_its_text_as_text_and_says_when_a_target_is_not_reached(cli, tmp_path):
    arms = [
        {"name": "=1+1 <b>$x_1$|", "experiment": "demo_fedvln"},
        {"name": "b", "experiment": "demo_pfednavi", "settings": ["federated.target_loss=99"]},
    ]
    (tmp_path / "mine.yaml").write_text(json.dumps({"about": "Mine.", "metrics": ["sr"], "arms": arms}))
    out = cli("study", tmp_path / "mine.yaml", *SHORT, *FEW_CLIENTS, "--seeds", 1, "--out", tmp_path)[1]
    assert all(text in out for text in ("FedVLN + fine-tuning", "another house's model", "worst tenth", "improved"))
    assert r"=1+1 \<b\>\$x_1\$\|" in out and "not reached" in out and "val_seen, mean of houses" in out
    assert rows_of(tmp_path / "mine.csv")[0]["arm"].startswith("'=")
    assert latex(r"\x $5 50%") == r"\textbackslash{}x \$5 50\%" and r"\$x\_1\$" in (tmp_path / "mine.tex").read_text()


@pytest.fixture
def study(tmp_path, cli):
    """Runs a study of the demo's DUET, whose arms have the given settings."""

    def run(arms, *options, metrics=("tl",)):
        listed = [{"name": f"arm{n}", "experiment": "demo", "settings": own} for n, own in enumerate(arms)]
        text = {"about": "Mine.", "metrics": metrics, "splits": ["val_unseen"], "settings": BRIEF, "arms": listed}
        (tmp_path / "mine.yaml").write_text(json.dumps(text))
        return cli("study", tmp_path / "mine.yaml", "--out", tmp_path / "out", *options)

    return run


def test_arms_start_from_one_backbone_unless_train_init_takes_its_place(cli, refused, small_data, tmp_path):
    arms = [
        {"name": "plain", "experiment": "demo", "settings": ["sdb.hypotheses=0"]},
        {"name": "longer", "experiment": "demo", "settings": ["sdb.hypotheses=0"], "iterations_factor": 1.5},
    ]
    text = {"about": "Mine.", "metrics": ["sr"], "splits": ["val_unseen"], "backbone": "demo", "arms": arms}
    text["settings"] = ["backbone.sdb.hypotheses=0"]
    (tmp_path / "mine.yaml").write_text(json.dumps(text))
    command = ["study", tmp_path / "mine.yaml", *BRIEF, "train.lr=0", "--seeds", 1, "--data", small_data]
    status, out, err = cli(*command, "--out", tmp_path, "backbone.train.lr=0.01")
    assert status == 0 and err.count("Its backbone comes first") == 1 and "| longer | 3.0 |" in out
    (backbone,) = (run for run in tmp_path.glob("runs/*") if not (run / "outcome.json").exists())
    assert load_config(backbone / "config.yaml").train.lr == 0.01
    weights = {RunFolder(run).default_weights() for run in tmp_path.glob("runs/*")}
    assert len(weights) == 1  # At a rate of 0 the arms end where they began.

    assert cli(*command, "train.init=null", "--arm", 0, "--out", tmp_path / "scratch")[0] == 0
    (scratch,) = tmp_path.glob("scratch/runs/*")
    assert RunFolder(scratch).default_weights() not in weights
    assert "backbone.train.lr has no effect" in refused(
        *command, "train.init=null", "backbone.train.lr=1", "--out", tmp_path
    )


def test_trials_on_other_data_are_other_trials_and_no_table_is_lost(study, tmp_path):
    first, second = (write_data(tmp_path / name, start) for name, start in (("d", 0), ("e", 3)))
    arms = [[f"data.annotations={root / 'datasets' / 'demo'}"] for root in (first, second)]
    assert study(arms, "--seeds", 2)[0] == 0 and len(list(tmp_path.glob("out/runs/*"))) == 4
    table = (tmp_path / "out" / "mine.md").read_text()
    assert "mine.seeds1.md" in study(arms, "--seeds", 1)[1] and (tmp_path / "out" / "mine.md").read_text() == table

    means = [row["mean"] for row in rows_of(tmp_path / "out" / "mine.csv")]
    for root, mean in zip((first, second), means, strict=True):
        assert study([[]], "--seeds", 2, "--data", root)[0] == 0
        assert rows_of(tmp_path / "out" / "mine.csv")[0]["mean"] == mean
    assert means[0] != means[1] and len(list(tmp_path.glob("out/runs/*"))) == 4
    assert table in [path.read_text() for path in tmp_path.glob("out/mine.earlier-*.md")]
    assert study([[]], "--seeds", 2, "--data", second, "train.init=/no/such")[0] == 1


def test_a_trial_on_meshes_is_not_taken_for_one_on_the_features_that_came_later(cli, tmp_path):
    demo = open_data(DataConfig(), "demo")
    root = write_data(tmp_path / "data", 0)
    (root / "connectivity").symlink_to(demo.roots[0] / "connectivity")
    (root / "datasets" / "r2r").mkdir()
    for split in ("train", "val_unseen"):
        (root / "datasets" / "r2r" / f"R2R_{split}.json").symlink_to(root / "datasets" / "demo" / f"DEMO_{split}.json")
    for scan in ("demo00", "demo24"):
        (scenes := root / "scene_datasets" / "mp3d" / scan).mkdir(parents=True)
        (scenes / f"{scan}.obj").write_text("v 0 0 0")

    def folder():
        settings = [f"data.roots=[{root}]", "benchmark.validation_splits=[val_unseen]", "vision.source=auto"]
        return Trial.within(tmp_path, load_config("duet_r2r", settings)).folder

    on_meshes = folder()
    (scenes / "demo24.obj").write_text("v 1 1 1")
    on_other_meshes = folder()
    (root / "features").mkdir()
    (root / "features" / "pth_vit_base_patch16_224_imagenet.hdf5").write_text("features")
    assert len({on_meshes, on_other_meshes, folder(), folder()}) == 3


def test_a_stopped_study_fails_and_leaves_no_table_under_its_name(study, tmp_path, monkeypatch):
    assert study([[]], "--seeds", 1)[0] == 0
    monkeypatch.setattr(preemption, "requested", lambda: True)
    status, out, err = study([[]], "--seeds", 2)
    assert status == 75 and not out and "unfinished" in err and not (tmp_path / "out" / "mine.md").exists()


def test_a_studys_mistakes_are_found_before_training(study, tmp_path):
    assert "In the arm arm1: sdb.rank" in study([[], ["sdb.rank=0"]])[2]
    assert "has no metric lps" in study([[]], metrics=["lps"])[2]
    assert "privacy.noise has no effect" in study([[]], "privacy.noise=8")[2]
    assert "arm0 and arm1 one and the same" in study([["sdb.hypotheses=0"], []], "sdb.hypotheses=2")[2]
    assert not (tmp_path / "out").exists()


def test_more_jobs_than_gpus_share_them(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,7")
    jobs = [["sh", "-c", f"echo $CUDA_VISIBLE_DEVICES > {tmp_path}/{number}"] for number in range(5)]
    run_in_parallel(jobs, 5)
    assert [(tmp_path / str(number)).read_text().strip() for number in range(5)] == ["4", "7", "4", "7", "4"]
