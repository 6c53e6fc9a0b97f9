import io
import json
import shutil
import struct

import pytest
import yaml
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import habitat_sdb
from habitat_sdb.runs.log import read_log
from tests.small_runs import BRIEF, contents

COMMIT = "0" * 40


def test_tensorboard_gets_the_rate_the_settings_and_a_video(small_data, tmp_path, with_validation_videos):
    settings = [*BRIEF, "train.schedule=linear", "train.warmup=0", "train.lr=0.01", "train.log_every=1"]
    run = habitat_sdb.train("demo", settings, out=tmp_path, data=small_data)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("train/lr")] == pytest.approx([0.01, 0.005])
    (text,) = events.Tensors("settings/text_summary")
    assert yaml.safe_load(text.tensor_proto.string_val[0])["train"]["lr"] == 0.01
    assert events.PluginTagToContent("hparams")
    (image,) = events.Images("val_unseen/video")
    decisions = json.loads((tmp_path / "traces" / "val_unseen.json").read_text())
    first = habitat_sdb.evaluate(run).episodes[0]["instr_id"]
    assert Image.open(io.BytesIO(image.encoded_image_string)).n_frames == len(decisions[first]) + 1


def leveldb_records(log):
    """W&B's offline file is a LevelDB log: a 7-byte header, then fragments in blocks of 32 KiB."""
    start, record = 7, b""
    while start + 7 <= len(log):
        if (room := -start % 32768) < 7:
            start += room
        _, length, kind = struct.unpack_from("<IHB", log, start)
        record += log[start + 7 : start + 7 + length]
        start += 7 + length
        if kind in (1, 4):
            yield record
            record = b""


def test_wandb_gets_one_run_across_a_resume(small_data, tmp_path, monkeypatch, with_validation_videos):
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb_home"))
    for iterations in (1, 2):
        settings = [*BRIEF, f"train.iterations={iterations}", "train.wandb=mine"]
        habitat_sdb.train("demo", settings, out=tmp_path / "run", data=small_data)
    wandb.teardown()
    runs, losses = [], {}
    for file in (tmp_path / "run" / "wandb").glob("offline-*/*.wandb"):
        for record in map(Record.FromString, leveldb_records(file.read_bytes())):
            row = {"/".join(item.nested_key) or item.key: json.loads(item.value_json) for item in record.history.item}
            if "train/loss" in row:
                losses[row["step"]] = row["train/loss"]
            if record.HasField("run"):
                runs.append(record.run)
    assert losses == {row["step"]: row["loss"] for row in read_log(tmp_path / "run") if row["kind"] == "train"}
    assert len(losses) == 2 and {(run.project, run.run_id) for run in runs} == {("mine", runs[0].run_id)}
    assert "max_grad_norm" in str(runs[0].config) and str(small_data) not in str(runs[0].config)
    assert list((tmp_path / "run" / "wandb").rglob("*.gif"))


def test_an_export_acts_as_its_run_and_holds_no_local_path(small_run, small_data, tmp_path):
    split = shutil.copy(small_data / "datasets" / "demo" / "DEMO_train.json", tmp_path / "own.json")
    settings = [*BRIEF, f"train.init={small_run}", f"benchmark.train_split={split}"]
    run = habitat_sdb.train("demo", settings, out="further", data=small_data)
    exported = habitat_sdb.export(run, "shared")
    assert habitat_sdb.evaluate(exported, data=small_data).episodes == habitat_sdb.evaluate(run).episodes
    for file, content in contents(exported.path).items():
        assert str(tmp_path.parent).encode() not in content, file
    with pytest.raises(habitat_sdb.UserError, match="not empty"):
        habitat_sdb.export(run, "shared")


@pytest.fixture
def hub(small_run, tmp_path, monkeypatch):
    """The Hub's own cache, holding an export as someone/agent."""
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub" / "models--someone--agent"
    habitat_sdb.export(small_run, repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    return repository


@pytest.mark.parametrize("suffix", ["", f"@{COMMIT}", "/checkpoints/best.safetensors"])
def test_a_hub_name_serves_as_a_run_and_the_cache_stays_as_it_is(suffix, hub, small_run, small_data):
    before = contents(hub)
    result = habitat_sdb.evaluate(f"hf://someone/agent{suffix}", data=small_data)
    assert result.scores == habitat_sdb.evaluate(small_run).scores
    assert result.predictions.parts[0] == "runs" and contents(hub) == before


def test_training_starts_from_a_hub_name(hub, small_run, small_data):
    runs = [
        habitat_sdb.train("demo", [*BRIEF, f"train.init={source}"], out=name, data=small_data)
        for name, source in (("from_hub", "hf://someone/agent"), ("from_disk", small_run))
    ]
    assert runs[0].config.train.init == "hf://someone/agent"
    assert runs[0].config.inputs == runs[1].config.inputs and runs[0].scores == runs[1].scores


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("someone/agent", "There is no run at someone/agent"),
        ("hf://someone", "not a Hugging Face name"),
        ("hf://someone/other", "Cannot get someone/other"),
        ("hf://someone/agent/missing.pt", "missing.pt"),
    ],
)
def test_a_wrong_name_is_refused(name, message, hub, refused):
    assert message in refused("eval", name)
