"""`python -m habitat_sdb.run`."""

import json
import runpy
import sys
from pathlib import Path

import imageio_ffmpeg
import pytest
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig

from habitat_sdb.common import process
from tests.small_runs import BRIEF


@pytest.fixture
def baselines(small_data, tmp_path, monkeypatch):
    """Runs the program in this process, and gives its error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(process, "tune_process", lambda: None)
    monkeypatch.setattr(HydraConfig.instance(), "cfg", None)
    store = ConfigStore.instance().repo
    monkeypatch.setitem(store, "habitat_sdb_schema.yaml", store["habitat_sdb_schema.yaml"])

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["run", *arguments, *BRIEF, f"data.roots=[{small_data}]"])
        try:
            runpy.run_module("habitat_sdb.run", run_name="__main__")
        except SystemExit as exit:
            return exit.code

    return run


def test_each_job_of_a_sweep_has_a_folder_of_its_own(baselines):
    assert not baselines("--multirun", "train.lr=0.1,0.01")
    assert sorted(path.name for path in Path("runs").iterdir()) == ["demo_train.lr=0.01", "demo_train.lr=0.1"]
    error = baselines("habitat_baselines.checkpoint_folder='runs/demo_train.lr=0.1'")
    assert error.endswith("choose another habitat_baselines.checkpoint_folder.")


@pytest.mark.parametrize(
    "setting", ["habitat_baselines.eval.video_option=[disk]", "habitat_baselines.writer_type=wb", "privacy.noise=8"]
)
def test_a_key_that_would_be_ignored_is_refused(setting, baselines):
    assert f"{setting.partition('=')[0]} has no effect" in baselines(setting)


def test_evaluation_heeds_our_settings(baselines, small_run):
    evaluate = ["habitat_baselines.checkpoint_folder=run", "habitat_baselines.evaluate=True"]
    assert not baselines(*evaluate, "vision.blank=true")
    assert len(json.loads((small_run / "predictions" / "val_unseen.blank.json").read_text())) == 3
    assert "cannot change after training" in baselines(*evaluate, "sdb.hypotheses=2")


def test_video_option_films_each_episode_with_a_frame_for_each_viewpoint(baselines, small_run):
    evaluate = ["habitat_baselines.checkpoint_folder=run", "habitat_baselines.evaluate=True"]
    assert "must be [disk]" in baselines(*evaluate, "habitat_baselines.eval.video_option=[tensorboard]")
    assert not baselines(*evaluate, "habitat_baselines.eval.video_option=[disk]")
    for prediction in json.loads((small_run / "predictions" / "val_unseen.json").read_text()):
        (video,) = (small_run / "videos").glob(f"episode={prediction['instr_id']}-*spl=*.mp4")
        assert imageio_ffmpeg.count_frames_and_secs(video)[0] == len(prediction["trajectory"])
