"""Nothing of the user's is overwritten, and files can be shared as the umask allows."""

import io
import os
import shutil
import stat
from pathlib import Path

import pytest
from PIL import Image

from tests.small_runs import BRIEF, contents, write_data


def test_a_run_whose_checkpoints_were_moved_is_left_alone(small_run, refused):
    shutil.move(small_run / "checkpoints", "elsewhere")
    before = contents(small_run)
    assert "no latest checkpoint" in refused("train", "demo", *BRIEF, "policy=envdrop", "--out", small_run)
    assert contents(small_run) == before


def test_a_users_habitat_config_is_left_alone(refused, tmp_path):
    (tmp_path / "habitat.yaml").write_text("mine: true")
    assert "holds habitat.yaml" in refused("train", "demo", *BRIEF, "--out", tmp_path)


def test_render_replaces_its_own_sheet_and_not_the_scenes_texture(cli, refused, tmp_path):
    (tmp_path / "room.obj").write_text(
        "mtllib room.mtl\nv -9 1 -9\nv 9 1 -9\nv 0 1 9\nvt 0 0\nusemtl a\nf 1/1 2/1 3/1\n"
    )
    (tmp_path / "room.mtl").write_text("newmtl a\nmap_Kd room.png\n")
    Image.new("RGB", (16, 16), "red").save(tmp_path / "room.png")
    render = ["render", tmp_path / "room.obj", "--at", 0, 0, 0, "--size", 8, "--out"]
    assert "the scene's own files" in refused(*render, tmp_path / "room.png")
    assert [cli(*render, tmp_path / name)[0] for name in ("views.png", "views.npy") * 2] == [0] * 4


def test_score_and_report_replace_only_their_own_files(small_run, cli, refused, tmp_path):
    data = write_data(tmp_path / "data", 0)
    score = ["score", small_run / "predictions/val_unseen.json", "--dataset", "demo", "--split", "val_unseen"]
    score += ["--data", data, "--per-episode"]
    for file in (*data.glob("datasets/demo/*"), score[1]):
        assert "would overwrite" in refused(*score, file)
    assert cli(*score, "each.json")[0] == cli(*score, "each.json")[0] == 0

    for name in ("index.html", "learning.png"):
        Path(name).write_text("mine")
    assert "would overwrite index.html" in refused("report", small_run, "--out", "index.html")
    assert "would overwrite learning.png" in refused("report", small_run, "--figures", ".")


def test_no_key_is_replaced(cli, refused, tmp_path):
    pytest.importorskip("flwr")
    init = ["federation", "init", tmp_path / "keys", "--address", "127.0.0.1:9443", "--house", "a"]
    cli(*init)
    before = contents(tmp_path / "keys")
    (tmp_path / "keys" / "server" / "homes" / "a.pub").unlink()
    assert cli(*init)[0] == 0 and contents(tmp_path / "keys") == before
    shutil.move(tmp_path / "keys" / "server", tmp_path / "server")
    assert "belongs to a server" in refused(*init) and contents(tmp_path / "keys").items() < before.items()
    assert stat.S_IMODE((tmp_path / "keys" / "homes" / "a" / "key").stat().st_mode) == 0o600


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660)])
def test_a_runs_files_and_the_cached_scenes_follow_the_umask(umask, mode, small_data, cli, tmp_path):
    cached, before = Path(os.environ["HABITAT_SDB_CACHE"], "derived", "scenes"), os.umask(umask)
    known = set(cached.glob("*"))
    try:
        cli("train", "demo", *BRIEF, f"vision.vfov_deg={40 + umask}", "--data", small_data, "--out", tmp_path)
    finally:
        os.umask(before)
    files = [tmp_path / "checkpoints" / "best.safetensors", *set(cached.glob("*")) - known]
    assert len(files) > 1 and {stat.S_IMODE(path.stat().st_mode) for path in files} == {mode}


def test_a_checkpoint_that_may_not_be_read_is_not_called_damaged(small_run, small_data, refused, monkeypatch):
    def guarded(path, *rest, **named):
        if path.name == "latest.safetensors":
            raise PermissionError(13, "Permission denied")
        return io.open(path, *rest, **named)  # noqa: UP020

    before = contents(small_run)
    with monkeypatch.context() as patched:
        patched.setattr(Path, "open", guarded)
        assert "may not read" in refused("train", "demo", *BRIEF, "--data", small_data, "--out", small_run)
    assert contents(small_run) == before


def test_features_and_doctor_leave_the_users_files(cli, tmp_path):
    (mine := tmp_path / "k.tsv.partial" / "notes.png").parent.mkdir()
    Image.new("RGB", (8, 8)).save(mine)
    assert cli("features", "demo", "--scan", "demo00", "--out", tmp_path / "k.tsv")[0] == 0
    assert list(mine.parent.iterdir()) == [mine]
    doctor = ["doctor", "benchmark=demo", "vision=demo", "--scan", "demo00", "--out"]
    assert "would overwrite" in cli(*doctor, mine)[2]
    assert cli(*doctor, tmp_path / "sheet.png")[0] == cli(*doctor, tmp_path / "sheet.png")[0] == 0
