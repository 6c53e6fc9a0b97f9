"""A device's rasteriser is trusted only once it has given the CPU's pixels."""

import sys
from types import SimpleNamespace

import pytest
import torch

from habitat_sdb.vision.raster import cpu, first_use
from habitat_sdb.vision.rooms import rooms_mesh
from habitat_sdb.vision.scene import build_scene
from tests.helpers import CPU


def crash(*arguments):
    raise RuntimeError("no kernel image is available")


FAULTS = {
    "none": {},
    "first scene only": {"draw": lambda scenes, *rest: cpu.draw([scenes[0]] * len(scenes), *rest)},
    "mirrored skybox": {"look_up": lambda faces, turns, rays: cpu.look_up(faces, -turns, rays)},
    "crash": {"resample": crash},
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_or_failing_driver_gives_way_to_the_cpu(fault, monkeypatch, capsys):
    offered = SimpleNamespace(**{name: getattr(cpu, name) for name in ("draw", "resample", "look_up")} | FAULTS[fault])
    monkeypatch.setitem(sys.modules, "offered_driver", offered)
    driver = first_use.checked_driver("offered_driver", CPU)
    assert (driver is offered) == (fault == "none") == ("the CPU draws" not in capsys.readouterr().err)
    scenes = [build_scene(rooms_mesh(3000, 8, seed)) for seed in (5, 6)]
    torch.testing.assert_close(first_use._pictures(driver, scenes, CPU), first_use._pictures(cpu, scenes, CPU))
