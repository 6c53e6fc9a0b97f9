import pytest
import torch

from habitat_sdb.vision import device_check
from habitat_sdb.vision.raster import cpu
from tests.helpers import CPU


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """Inductor would take a minute to build the encoder."""
    monkeypatch.setattr(torch, "compile", lambda network, **options: network)


def failures():
    return {text.partition(":")[0]: text for passed, text in device_check.findings(CPU) if not passed}


def test_a_sound_device_passes_with_its_rates_and_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HABITAT_SDB_CACHE", str(tmp_path))
    found = list(device_check.findings(CPU))
    assert len(found) == 3 and all(passed and "panoramas/s" in text for passed, text in found), found
    assert not list(tmp_path.iterdir())


def test_pictures_of_the_wrong_house_or_viewpoint_fail(monkeypatch):
    draw, look_up = cpu.draw, cpu.look_up
    monkeypatch.setattr(cpu, "draw", lambda scenes, *rest: draw([scenes[0]] * len(scenes), *rest))
    monkeypatch.setattr(cpu, "look_up", lambda skyboxes, *rest: look_up(skyboxes[::-1], *rest))
    assert set(failures()) == {"Rasteriser", "Skyboxes"}


def test_a_wrong_compiled_encoder_fails_and_so_does_a_check_that_raises(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda network, **options: lambda images: -network(images))
    monkeypatch.setattr(cpu, "look_up", None)
    found = failures()
    assert set(found) == {"Skyboxes", "Encoder"} and "TypeError" in found["Skyboxes"] and "differ" in found["Encoder"]


def test_features_of_the_wrong_batch_fail(monkeypatch):
    overlapped = device_check.render_and_encode
    monkeypatch.setattr(device_check, "render_and_encode", lambda batches, *rest: overlapped(batches[::-1], *rest))
    assert set(failures()) == {"Encoder"}
