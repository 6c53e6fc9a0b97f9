"""Several sets of houses in one run, files of millions of episodes, and benchmarks other than a run's own."""

import json
import re
import shutil
from collections import Counter
from pathlib import Path

import msgspec
import pytest

from habitat_sdb.common import disk_cache
from habitat_sdb.common.disk_cache import digest
from habitat_sdb.common.errors import UserError
from habitat_sdb.common.files import cache_folder
from habitat_sdb.configs.data import BenchmarkConfig, DataConfig
from habitat_sdb.configs.datasets import REGISTERED
from habitat_sdb.configs.loading import load_config
from habitat_sdb.data import episode_table
from habitat_sdb.data.benchmarks import files
from habitat_sdb.data.benchmarks.registry import register_benchmark
from habitat_sdb.data.benchmarks.splits import load_training_split, read_episodes
from habitat_sdb.data.episode_table import EpisodeTable
from habitat_sdb.data.folder import DataFolder, open_data
from habitat_sdb.data.houses import House
from habitat_sdb.envs.batched_env import BatchedEnv
from habitat_sdb.runs.inputs import episodes_digest
from habitat_sdb.trainers.leaks import find_leaks
from habitat_sdb.trainers.learner import EpisodeSampler
from habitat_sdb.trainers.mixing import MixSchedule
from habitat_sdb.trainers.setup import read_splits
from tests.data.hallways import VIEWPOINTS, continuous, path_record, write, write_features, write_graph, write_hallways
from tests.runs.test_changes import rewrite
from tests.small_runs import BRIEF

TRAIN = ["train", "demo", *BRIEF, "benchmark=r2r", "vision.houses=matterport3d", "vision.source=own.hdf5"]
MIX = ["benchmark.mix.more.split=more.json", "benchmark.mix.more.ratio=2", "benchmark.mix.more.source=more.hdf5"]


@pytest.fixture
def root(tmp_path, monkeypatch):
    """The run's own features are all 1. The further set's are all 2, also in the house that both have."""
    monkeypatch.chdir(tmp_path)
    root = tmp_path / "data"
    monkeypatch.setenv("HABITAT_SDB_DATA", str(root))
    write_hallways(root, "hall", "far")
    for split in ("train", "val_unseen"):
        write(root / "datasets/r2r" / f"R2R_{split}.json", [path_record(1), path_record(2, length=3)])
    write(root / "datasets/r2r/more.json", [path_record(7, scan) for scan in ("far", "hall", "far")])
    write_features(root / "features/own.hdf5", ["hall"], 1)
    write_features(root / "features/more.hdf5", ["hall", "far"], 2)
    return root


@pytest.fixture
def every_file_is_large(monkeypatch):
    monkeypatch.setattr(files, "LARGE_BYTES", 0)
    monkeypatch.setattr(episode_table, "_EPISODES_PER_BLOCK", 64)
    monkeypatch.setattr(disk_cache, "_allowance", {})


@pytest.mark.parametrize(
    ("ratios", "sizes", "order"),
    [([1, 1], [5, 90], "0101"), ([1, 9], [5, 5], "01111111110"), ([1, 0.5, None], [4, 4, 8], "01220220")],
)
def test_sets_take_turns_in_their_ratio(ratios, sizes, order):
    schedule = MixSchedule(ratios, sizes)
    assert "".join(str(schedule.at(step)[0]) for step in range(len(order))) == order
    earlier = Counter()
    for index, turn in map(schedule.at, range(50)):
        assert turn == earlier[index]
        earlier[index] += 1


def test_each_set_is_seen_in_its_own_pictures_and_the_run_resumes(root, cli, refused, monkeypatch, every_file_is_large):
    seen = []
    observe = BatchedEnv.observe

    def watch(env, state, *arguments):
        observation = observe(env, state, *arguments)
        seen.append((env.episodes[0].instr_id == "7_0", observation.features_BVD.max().item()))
        return observation

    monkeypatch.setattr(BatchedEnv, "observe", watch)
    status, out, err = cli(*TRAIN, *MIX, "--out", "run")
    assert status == 0 and set(seen) == {(False, 1), (True, 2)}
    assert "66.7% of iterations: 3 episodes of more.json" in out + err and "start from a pretrained" in out + err
    assert "WARNING: benchmark.train_split holds 2 episodes of val_unseen" in Path("run/log.txt").read_text()
    assert cli("data", "check", *TRAIN[1:], *MIX)[1].startswith("Ready: 7 episodes in 2 houses")

    assert cli(*TRAIN, *MIX, "train.iterations=3", "--out", "run")[0] == 0
    write_features(root / "features/more.hdf5", ["hall", "far"], 3)
    assert "other pictures of benchmark.mix.more" in refused(*TRAIN, *MIX, "train.iterations=4", "--out", "run")


def test_pretraining_walks_each_sets_houses_and_its_feature_file_may_be_a_later_runs_set(root, cli):
    status, _, err = cli(*TRAIN, *MIX, "trainer=pretrain", "benchmark.validation_splits=[]", "--out", "run")
    assert status == 0, err
    swapped = ["vision.source=more.hdf5", "benchmark.mix.more.split=train", "benchmark.mix.more.source=own.hdf5"]
    status, _, err = cli(*TRAIN, *swapped, "train.init=run", "--out", "tuned")
    assert status == 0, err


def test_a_set_that_does_not_fit_is_named(root, refused):
    assert "Add benchmark.mix.more.split=" in refused(*TRAIN, *MIX[1:])
    assert "benchmark.mix.more.ratio must be 0.01" in refused(*TRAIN, *MIX, "benchmark.mix.more.ratio=0")
    (root / "scene_datasets/gibson").mkdir(parents=True)
    shutil.copy(open_data(DataConfig(), "demo").scene("demo", "demo00"), root / "scene_datasets/gibson/far.glb")
    gibson = [MIX[0], "benchmark.mix.more.houses=gibson", "benchmark.mix.more.source=mesh"]
    assert "Set benchmark.mix.more.houses=stand_ins" in refused(*TRAIN, *gibson)
    assert "add benchmark.mix.more.split=null" in refused(*TRAIN, "benchmark.mix.more.split=lost.json")
    assert "benchmark.mix.more.houses must be" in refused(*TRAIN, *MIX, "benchmark.mix.more.houses=mars")
    assert "their objects differ" in refused(*TRAIN, *MIX, "benchmark.mix.more.dataset=soon")
    write_features(root / "features/more.hdf5", ["hall", "far"], width=9)
    assert "are 9 wide, and the run's own are 8" in refused(*TRAIN, *MIX)


def test_a_set_may_be_rendered_in_other_houses_and_come_from_another_benchmark(root, cli):
    demo = open_data(DataConfig(), "demo")
    write(root / "few.json", json.loads(demo.annotations("demo", "train").read_text())[:1])
    (scene := root / "scene_datasets/stand_ins/hall/hall.glb").parent.mkdir(parents=True)
    shutil.copy(demo.scene("demo", "demo00"), scene)
    own = ["benchmark=r2r", "vision.houses=stand_ins"]
    mix = [f"benchmark.mix.old.{word}" for word in ("split=data/few.json", "ratio=1", "dataset=demo", "houses=demo")]
    status, out, err = cli("train", "demo", *BRIEF, *own, *mix, "--out", "run")
    assert status == 0 and "few.json; demo pictures from mesh" in out + err


@pytest.mark.parametrize("dataset", ["demo", "demo_soon", "demo_rxr"])
def test_a_packed_file_gives_the_same_episodes_order_and_digest(dataset, request, monkeypatch):
    data = open_data(DataConfig(), "demo")
    split = "val_unseen_house" if dataset == "demo_soon" else "val_unseen"
    plain = read_episodes(data, dataset, split)
    request.getfixturevalue("every_file_is_large")
    load_training_split(data, BenchmarkConfig(dataset), split)
    monkeypatch.setattr(files, "_streamed", lambda file: pytest.fail("the cached table was not used"))
    table = load_training_split(data, BenchmarkConfig(dataset), split)
    assert isinstance(table, EpisodeTable) and list(table) == plain and table[-3:] == plain[-3:]
    assert EpisodeSampler(table, 3, 2).at(50, 1) == EpisodeSampler(plain, 3, 2).at(50, 1)

    # This is how the digests that stored runs hold were worked out.
    houses = [data.house(scan) for scan in sorted({e.scan for e in plain})]
    graphs = [(house.viewpoints, house.position_N3.tolist(), house.joined_NN.tobytes()) for house in houses]
    rows = [(e.instr_id, e.scan, e.instruction, e.heading, e.path, e.target) for e in plain]
    assert episodes_digest(table, data) == episodes_digest(plain, data) == digest(msgspec.json.encode([graphs, rows]))


def test_the_cached_table_follows_the_file_and_the_graphs_and_survives_damage(root, every_file_is_large):
    def first():
        return load_training_split(DataFolder(DataConfig([str(root)])), BenchmarkConfig(), "more.json")[0]

    assert first().path == (0, 1, 2, 3, 4)
    far = DataFolder(DataConfig([str(root)])).house("far")
    write_graph(root, House("far", VIEWPOINTS[::-1], far.position_N3, far.joined_NN))
    assert first().path == (4, 3, 2, 1, 0)
    for block in cache_folder().glob("derived/episodes/*/*.0"):
        block.write_bytes(block.read_bytes().replace(b"door", b"dour"))
    assert first().instruction == "Walk to door 7."

    file = root / "datasets/r2r/more.json"
    for encoding in ("utf-8-sig", "utf-16"):
        file.write_text(json.dumps([path_record(instructions=[f"Café {encoding}"])], ensure_ascii=False), encoding)
        assert first().instruction == f"Café {encoding}"
    file.write_text(json.dumps([path_record()] * 2)[:-20])
    with pytest.raises(UserError, match=r"more\.json is truncated"):
        first()


def test_a_run_is_evaluated_on_another_benchmark_and_on_a_users_own(root, cli, refused, request):
    @register_benchmark
    def errands(file):
        for number, line in enumerate(file.read_text().splitlines()):
            yield path_record(number, instructions=[line])

    request.addfinalizer(lambda: REGISTERED.pop("errands"))
    write(root / "datasets/r4r/R4R_val_unseen.json", [path_record(40)])
    (root / "datasets/errands").mkdir()
    (root / "datasets/errands/val_unseen.txt").write_text("Fetch the post.\nWater the plants.\nGo to bed.")
    assert cli(*TRAIN, "--out", "run")[0] == 0
    results = [json.loads(cli("eval", "run", f"benchmark={name}", "--json")[1]) for name in ("r2r", "r4r", "errands")]
    assert [result["episodes"] for result in results] == [2, 1, 3]
    assert [result["changes"].get("benchmark.name") for result in results] == [None, "r4r", "errands"]
    for result, name in zip(results, ("r2r", "r4r", "errands"), strict=True):
        scored = cli("score", result["predictions"], "--dataset", name, "--split", "val_unseen", "--json")[1]
        assert json.loads(scored)["ndtw"] == pytest.approx(result["ndtw"])
    assert "trained to find its objects" in refused("eval", "run", "benchmark=reverie")
    assert "must be one of r2r" in refused("eval", "run", "benchmark=cvdn")
    assert cli(*TRAIN, "benchmark=errands", "benchmark.train_split=val_unseen", "--out", "own")[0] == 0


def test_a_run_without_digests_keeps_its_bare_names_for_its_own_data(root, cli, tmp_path):
    def name(split, *folders):
        out = cli("eval", "run", "--split", split, "--json", *(f"--data={folder}" for folder in folders))[1]
        return Path(json.loads(out)["predictions"]).name

    assert cli(*TRAIN, "--out", "run")[0] == 0
    for checkpoint in Path("run/checkpoints").iterdir():
        rewrite(checkpoint, lambda config, *_: config.pop("inputs"))
    shutil.rmtree("run/provenance")
    write(tmp_path / "other/R2R/annotations/R2R_val_unseen.json", [path_record(3)])
    assert re.fullmatch(r"val_unseen\.\w{6}\.json", name("val_unseen", "other", root))
    assert name("val_unseen", shutil.copytree(root, "copy")) == "val_unseen.json"
    write(tmp_path / "other/R2R_VLNCE_v1-3/test/test.json", continuous([(0, 0)]))
    out = cli("eval", "run", "--split", "test", "--data", "other", "--data", root)[1]
    assert re.search(r"test\.\w{6}\.json, which is not for a leaderboard", out) and "Submit" not in out


@pytest.mark.parametrize("packed", [False, True])
def test_validation_episodes_and_unseen_houses_in_a_training_set_are_found(root, request, packed):
    if packed:
        request.getfixturevalue("every_file_is_large")
    folder = root / "datasets/r2r"
    write(folder / "R2R_val_seen.json", [path_record(3), path_record(4)])
    write(folder / "R2R_val_unseen.json", [path_record(5, "far")])
    copied = path_record(99, instructions=["walk to door 4 ."])
    write(folder / "more.json", [*(path_record(7, "far") for _ in range(70)), copied])
    settings = [*TRAIN[2:], *MIX, "benchmark.validation_splits=[val_seen,val_unseen]", "eval.episodes=1"]
    config, *episodes = read_splits(load_config("demo", [*settings, f"data.roots=[{root}]"]))
    assert find_leaks(config, *episodes) == {
        "benchmark.mix.more holds 1 episode of val_seen, so its scores are not held out": ["hall"],
        "benchmark.mix.more holds 1 house of val_unseen, so they are not unseen": ["far"],
    }
    assert len(find_leaks(config.with_changes({"adapted_to": ["far"]}), *episodes)) == 1
