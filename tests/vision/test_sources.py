import os
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.data import DataConfig
from habitat_sdb.configs.vision import VisionConfig
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.envs.scene_assets import open_assets
from habitat_sdb.vision.meshes.formats import read_mesh
from tests.helpers import CPU
from tests.vision import labelled
from tests.vision.labelled import FORMS, HOUSE, MP3D, SCAN, needs_habitat_sim, write_room

WIDTH, HEIGHT = 128, 96
EVERY_FORM = [pytest.param(form, marks=needs_habitat_sim) if form == "habitat_sim" else form for form in FORMS]


def open_room(root, **settings):
    vision = VisionConfig(**{"width": WIDTH, "height": HEIGHT, "encoder": "colours"} | settings)
    return open_assets(vision, DataFolder(DataConfig(roots=[str(root)])), [SCAN], CPU)


@pytest.mark.parametrize("form", EVERY_FORM)
def test_a_labelled_cube_and_markers_at_the_neighbours_appear_where_the_conventions_say(form, tmp_path):
    assets = open_room(write_room(tmp_path, form), **FORMS[form][1])
    views = assets.panoramas.pixels(np.array([0]))[0].numpy()
    expected, clear = labelled.expected_views(WIDTH, HEIGHT)
    wrong = (np.abs(views - expected).max(-1) > 3) & clear
    assert wrong.mean((1, 2)).max() < 0.02  # the markers

    candidates, focal = assets.graphs.candidates, HEIGHT / 2 / np.tan(np.pi / 6)
    assert len(candidates.view_NC[0]) == 3
    for view, (heading, elevation) in zip(candidates.view_NC[0].tolist(), candidates.direction_NC2[0], strict=True):
        toward = Rotation.from_euler("xz", [elevation, -heading]).apply([0, 1, 0])
        turn = Rotation.from_euler("xz", [30 * (view // 12 - 1), -30 * (view % 12)], degrees=True)
        right, ahead, up = turn.inv().apply(toward)
        predicted = (HEIGHT - 1) / 2 - focal * up / ahead, (WIDTH - 1) / 2 + focal * right / ahead
        assert np.argwhere(views[view].min(-1) > 215).mean(0) == pytest.approx(predicted, abs=0.7)


@pytest.mark.parametrize("suffix", ["tsv", "hdf5"])
def test_a_feature_file_holds_each_view_in_its_place(suffix, tmp_path, cli):
    root, out = write_room(tmp_path, "skybox_faces"), tmp_path / f"room.{suffix}"
    camera = [f"vision.width={WIDTH}", f"vision.height={HEIGHT}", "vision.encoder=colours"]
    assert "skybox photographs" in cli("features", *camera, "--data", root, "--out", out)[1]
    stored = open_room(root, source=str(out)).panoramas.features(torch.tensor([0]))[0]
    expected = open_room(root, source="skybox").panoramas._encoder(
        torch.from_numpy(labelled.expected_views(WIDTH, HEIGHT)[0]).byte()
    )
    assert (stored @ expected.T).argmax(1).tolist() == list(range(36))


@pytest.mark.parametrize("form", ["glb", pytest.param("habitat_sim", marks=needs_habitat_sim)])
def test_depth_is_metres_along_each_view_axis(form, tmp_path):
    depth = open_room(write_room(tmp_path, form), width=65, height=49, **FORMS[form][1]).panoramas.depth(np.array([0]))
    for view in (0, 17, 30):
        axes = Rotation.from_euler("xz", [30 * (view // 12 - 1), -30 * (view % 12)], degrees=True)
        for row, column in ((24, 32), (2, 60)):
            ray = axes.apply([(column - 32) / 24.5 * np.tan(np.pi / 6), 1, (24 - row) / 24.5 * np.tan(np.pi / 6)])
            assert depth[0, view, row, column] == pytest.approx(5 / np.abs(ray @ labelled.ROTATION).max(), abs=0.01)


def test_auto_takes_skyboxes_then_the_published_file_then_meshes(tmp_path):
    from habitat_sdb.vision.sources.factory import resolve_source

    def choice(**settings):
        vision = resolve_source(
            VisionConfig(source="auto", crop=0.9, **settings), DataFolder(DataConfig([str(tmp_path)])), [SCAN]
        )
        return vision.source, vision.width, vision.centre_crop

    assert choice() == ("mesh", 224, None)
    (tmp_path / "features").mkdir()
    (tmp_path / "features" / "pth_vit_base_patch16_224_imagenet.hdf5").touch()
    assert choice()[0].endswith(".hdf5") and choice(augment=True)[0] == choice(encoder="other")[0] == "mesh"
    labelled.write_skyboxes(tmp_path)
    assert choice() == ("skybox", 640, 0.9) and choice(houses="stand_ins")[0] == "mesh"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "lacks a_skybox3_sami.jpg"),
        (lambda path: path.write_bytes(path.read_bytes()[:2000]), "a_skybox3_sami.jpg is truncated"),
        (lambda path: path.write_text("<html>"), "a_skybox3_sami.jpg is not a readable JPEG"),
    ],
)
def test_a_bad_photograph_is_named(damage, message, tmp_path):
    damage(labelled.write_skyboxes(write_room(tmp_path)) / "a_skybox3_sami.jpg")
    with pytest.raises(UserError, match=message):
        open_room(tmp_path, source="skybox").panoramas.features(torch.tensor([0]))


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("room.obj", "room.mtl", "lost.mtl", "needs lost.mtl"),
        ("room.mtl", "room_000.jpg", "lost.jpg", "needs lost.jpg"),
        ("room.mtl", "room_000.jpg", "../outside.jpg", "not in the scene's folder"),
    ],
)
def test_an_obj_is_never_drawn_without_its_textures(file, old, new, message, tmp_path):
    labelled.write_obj(tmp_path / "scene" / "room.obj")
    (tmp_path / "outside.jpg").write_bytes((tmp_path / "scene" / "room_000.jpg").read_bytes())
    (path := tmp_path / "scene" / file).write_text(path.read_text().replace(old, new))
    with pytest.raises(UserError, match=message):
        read_mesh(tmp_path / "scene" / "room.obj")


def test_doctor_passes_sources_that_agree_and_fails_turned_or_blank_ones(tmp_path, cli):
    root = write_room(tmp_path, "glb", "skybox_faces")
    small = ["vision.encoder=colours", "vision.width=64", "vision.height=48", "--data", root]
    assert cli("features", *small, "--out", tmp_path / "own.hdf5")[0] == 0
    doctor = ["doctor", "--scan", SCAN, *small, "--out", tmp_path / "sheet.png"]
    status, out, _ = cli(*doctor, f"vision.source={tmp_path / 'own.hdf5'}")
    assert status == 0 and "builtin against skybox: they face the same" in out and "mean cosine 1.000" in out, out
    assert (tmp_path / "sheet.png").exists()

    quarter = Rotation.from_euler("z", 90, degrees=True).as_matrix()
    turned = HOUSE.__class__(SCAN, HOUSE.viewpoints, HOUSE.position_N3, HOUSE.joined_NN, quarter @ HOUSE.rotation_N33)
    labelled.write_json(root / "connectivity" / f"{SCAN}_connectivity.json", labelled.connectivity_entries(turned))
    status, out, _ = cli(*doctor)
    assert status == 1 and "FAIL  builtin against skybox: they agree best when one is turned by 90 degrees" in out

    labelled.write_textured_glb(root / f"{MP3D}.glb", turn=-np.eye(3))
    assert "FAIL  builtin: the views are blank" in cli(*doctor)[1]


@pytest.mark.skipif(bool(find_spec("habitat_sim")), reason="needs habitat-sim to be absent")
def test_without_habitat_sim_the_error_says_what_to_do(refused, tmp_path):
    assert "vision.renderer=builtin" in refused(
        "train", "demo", "vision.renderer=habitat_sim", "--out", tmp_path / "run"
    )


@needs_habitat_sim
def test_without_a_gl_context_the_error_says_what_to_do(tmp_path):
    scene = write_room(tmp_path, "glb") / f"{MP3D}.glb"
    command = ["render", scene, "--at", "0", "0", "0", "--renderer", "habitat_sim", "--out", tmp_path / "views.png"]
    no_driver = os.environ | {"__EGL_VENDOR_LIBRARY_FILENAMES": str(tmp_path / "none.json")}
    finished = subprocess.run(
        [sys.executable, "-m", "habitat_sdb", *command], env=no_driver, capture_output=True, text=True
    )
    assert finished.returncode == 1 and "OpenGL context" in finished.stderr and "Traceback" not in finished.stderr


@needs_habitat_sim
def test_habitat_sim_opens_a_house_quietly_and_without_its_lighting_tables(tmp_path, capfd, monkeypatch):
    from habitat_sdb.vision.sources import habitat_sim

    scene = write_room(tmp_path, "glb") / f"{MP3D}.glb"
    habitat_sim._LoadedHouse(scene, CPU)
    assert not capfd.readouterr().err
    monkeypatch.setattr(habitat_sim, "_HARMLESS_ERRORS", ["SSD Load Failure"])
    habitat_sim._LoadedHouse(scene, CPU)
    assert "/dev/null/unlit" in capfd.readouterr().err


@needs_habitat_sim
def test_training_benchmark_and_video_go_through_habitat_sim(tmp_path):
    """Each in a fresh process, since the order in which libraries load matters."""

    def run(*arguments):
        return subprocess.check_output([sys.executable, "-m", *map(str, arguments)], text=True)

    settings = ["vision.renderer=habitat_sim", "train.iterations=2", "train.batch_size=2", "eval.episodes=3"]
    run("habitat_sdb", "train", "demo", *settings, "vision.scene_memory_gb=0.01", "--out", tmp_path / "run")
    assert "drawn by habitat-sim" in run("habitat_sdb", "eval", tmp_path / "run", "--runner", "habitat")
    run("habitat_sdb", "video", tmp_path / "run", "--size", "320x180", "--fps", 2)
    assert list(tmp_path.glob("run/videos/*.mp4"))
    run("habitat_sdb.run", *settings, f"habitat_baselines.checkpoint_folder={tmp_path / 'baselines'}")


def test_an_added_house_is_recorded_and_drawn_from_its_mesh(tmp_path):
    from habitat_sdb.vision.sources.factory import for_filming, resolve_source

    labelled.write_skyboxes(tmp_path)
    (tmp_path / "scene_datasets" / "added" / "flat").mkdir(parents=True)
    (tmp_path / "scene_datasets" / "added" / "flat" / "flat.glb").touch()
    data = DataFolder(DataConfig([str(tmp_path)]))
    both = resolve_source(VisionConfig(source="auto"), data, [SCAN, "flat"])
    assert (both.houses, both.added, both.source) == ("matterport3d", ["flat"], "mesh")
    for alone in (resolve_source(both, data, ["flat"]), for_filming(VisionConfig(source="skybox"), data, "flat")):
        assert (alone.houses, alone.added, alone.source) == ("added", [], "mesh")
    assert for_filming(both, data, SCAN).added == []
    with pytest.raises(UserError, match="flat is an added house"):
        resolve_source(VisionConfig(source="skybox"), data, [SCAN, "flat"])
