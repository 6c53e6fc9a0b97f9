"""Stock Habitat on our task. habitat_sdb, imported by conftest.py, makes `import habitat` possible."""

import gzip
import json
import subprocess
import sys
from importlib.util import find_spec
from multiprocessing import forkserver

import habitat
import numpy as np
import pytest
from habitat.gym import make_gym_from_config

from habitat_sdb import CheckpointAgent, habitat_config
from habitat_sdb.data.benchmarks.splits import read_episodes
from habitat_sdb.envs.habitat.dataset import wrap_episodes
from habitat_sdb.envs.observation import action_toward, read_text


def python(code):
    finished = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def test_env_scores_the_reference_path_as_perfect():
    with habitat.Env(habitat_config("demo", ["habitat.task.lab_sensors.rgb.type=PanoramaSensor"])) as env:
        reading = env.reset()
        episode = env.current_episode.graph
        assert env.observation_space.contains(reading) and read_text(reading["instruction"]) == episode.instruction
        assert (env.render() == reading["rgb"][reading["view"]]).all() and reading["rgb"].std() > 10
        assert env.step(16)["viewpoint"] == episode.path[0] and env.sim.previous_step_collided
        for viewpoint in episode.path[1:]:
            reading = env.step(action_toward(reading, viewpoint))
        assert not env.episode_over and env.get_metrics()["success"] == 0
        env.step(0)
        assert env.episode_over
        assert [env.get_metrics()[key] for key in ("success", "spl", "ndtw", "cls")] == pytest.approx([1] * 4)
        env.reset()
        assert env.observation_space.contains(env.step(env.action_space.sample()))


def test_gym_rewards_progress_and_success():
    env = make_gym_from_config(habitat_config("demo"))
    reading = env.reset()
    total = 0
    path = env.current_episode(all_info=True).graph.path
    for viewpoint in path[1:]:
        reading, reward, done, _ = env.step(action_toward(reading, viewpoint))
        total += reward
        assert not done
    _, reward, done, info = env.step(0)
    assert done and total + reward == pytest.approx(info["tl"] + 2.5 - 0.01 * len(path))


def test_vector_env_workers_agree_with_this_process(monkeypatch):
    monkeypatch.setattr(forkserver._forkserver, "_preload_modules", ["json"])
    config = habitat_config("demo")
    local = make_gym_from_config(config)
    local.reset()
    with habitat.VectorEnv(make_gym_from_config, [(config,), (config,)]) as envs:
        envs.reset()
        assert envs.render("rgb_array").tobytes() == np.concatenate([local.render("rgb_array")] * 2).tobytes()
        moved, stopped = envs.step([1, 0])
    np.testing.assert_allclose(moved[0]["features"], local.step(1)[0]["features"], atol=1e-5)
    assert (moved[2], stopped[2]) == (False, True)
    assert forkserver._forkserver._preload_modules == ["json"]


def test_stock_benchmark_runs_from_the_runs_own_file(trained_run):
    scores = habitat.Benchmark(str(trained_run / "habitat.yaml")).evaluate(CheckpointAgent.load(trained_run), 30)
    assert scores["sr"] > 0.6


def test_starts_agree_with_vln_ce(real_root, real_data):
    theirs = json.loads(gzip.decompress((real_root / "extra" / "R2R_VLNCE_v1-3_val_seen.json.gz").read_bytes()))
    ours = {e.episode_id: e for e in wrap_episodes(read_episodes(real_data, "r2r", "val_seen"), real_data)}
    pairs = [(ours[f"{e['trajectory_id']}_0"], e) for e in theirs["episodes"]]
    apart = [np.subtract(a.start_position, b["start_position"])[::2] for a, b in pairs]
    turns = [2 * np.arccos(min(abs(np.dot(a.start_rotation, b["start_rotation"])), 1)) for a, b in pairs]
    assert np.median(np.abs(apart)) < 1e-3 and np.degrees(np.median(turns)) < 15


def test_importing_the_package_loads_neither_torch_nor_habitat():
    code = "import sys, habitat_sdb.cli.main; print({'torch', 'habitat', 'numpy'} & set(sys.modules))"
    assert python(code) == "set()\n"


@pytest.mark.skipif(find_spec("habitat_sim") is not None, reason="habitat-sim is installed")
def test_placeholders_do_not_outlive_the_import():
    from habitat.tasks.rearrange import rearrange_sim

    assert "habitat_sim" not in sys.modules and find_spec("magnum") is None
    with pytest.raises(ImportError, match="needs habitat-sim"):
        rearrange_sim.mn.Vector3(0, 0, 0)


def test_habitat_imports_where_opencv_cannot(tmp_path):
    (tmp_path / "cv2.py").write_text("raise ImportError('libGL.so.1: cannot open shared object file')")
    code = f"""
import sys; sys.path.insert(0, {str(tmp_path)!r})
import multiprocessing.forkserver, habitat_sdb, habitat
assert multiprocessing.forkserver._forkserver._preload_modules == ["__main__"]
from habitat_baselines.common.baseline_registry import baseline_registry
print(baseline_registry.get_trainer("vln_federated").__name__, len(habitat.Env(habitat_sdb.habitat_config()).reset()))
"""
    assert python(code) == "VlnTrainer 11\n"


def test_users_measures_of_every_form_are_reported(small_run, cli):
    import habitat

    @habitat.registry.register_measure
    class Assorted(habitat.Measure):
        def _get_uuid(self, *args, **kwargs):
            return "assorted"

        def reset_metric(self, *args, episode, **kwargs):
            rare = 4 if episode.episode_id == "24000_0" else None
            self._metric = {"flag": np.bool_(True), "cell": np.full(1, 2.0), "rare": rare, "picture": np.zeros((2, 2))}

        update_metric = reset_metric

    with pytest.warns(UserWarning, match="assorted/picture is not a number"):
        out = cli("eval", small_run, "--runner=habitat", "habitat.task.measurements.assorted.type=Assorted", "--json")[
            1
        ]
    own = {key: value for key, value in json.loads(out).items() if key.startswith("assorted")}
    assert own == {"assorted/flag": 1, "assorted/cell": 2, "assorted/rare": 4}
