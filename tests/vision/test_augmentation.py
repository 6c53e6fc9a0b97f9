import pytest
import torch

from habitat_sdb.configs.vision import VisionConfig
from habitat_sdb.vision import augmentation
from habitat_sdb.vision.augmentation import AugmentationSeeds, colour_jitter

VISITS = AugmentationSeeds(torch.tensor([3, 70]), torch.tensor([0, 2]))
COLOURS = torch.tensor([[200, 30, 90], [15, 160, 240], [128, 128, 128]], dtype=torch.uint8)
# What version 0.2.0 made of those colours, along each axis in turn.
EXPECTED = [[[176, 25, 102], [21, 158, 186], [133, 124, 126]], [[243, 18, 115], [7, 181, 255], [142, 131, 138]]]


@pytest.mark.parametrize("pixels_per_pass", [1, 4, 100])
def test_relighting_is_unchanged_by_its_passes_and_by_autocast(pixels_per_pass, monkeypatch):
    monkeypatch.setitem(augmentation._PIXELS_PER_PASS, "cpu", pixels_per_pass)
    views = COLOURS.repeat(2, 1, 1)
    with torch.autocast("cpu", torch.bfloat16):
        colour_jitter(views, torch.eye(3), VISITS, VisionConfig())
    assert views.tolist() == EXPECTED
