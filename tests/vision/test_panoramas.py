import pytest
import torch

from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.schema import DataConfig, VisionConfig
from habitat_sdb.data.folder import open_data
from habitat_sdb.vision import panoramas
from habitat_sdb.vision.encoders import build_encoder
from tests.helpers import CPU


def open_panoramas(**settings):
    data = open_data(DataConfig(), "demo")
    config = VisionConfig(houses="demo", width=16, height=16, encoder="colours", **settings)
    return panoramas.Panoramas(config, data, [data.house(scan) for scan in data.scans()[:4]], CPU)


def test_a_tight_budget_changes_no_feature_and_loads_no_house_twice(monkeypatch):
    batches = torch.randint(36, (5, 6), generator=torch.Generator().manual_seed(0))
    expected = open_panoramas().features(batches.flatten())
    loaded, load = [], panoramas.load_scene
    monkeypatch.setattr(panoramas, "load_scene", lambda *args: loaded.append(args[2]) or load(*args))
    tight = open_panoramas(scene_memory_gb=0)
    torch.testing.assert_close(torch.cat([tight.features(batch) for batch in batches]), expected)
    assert len(loaded) == len(set(loaded)) > 2 and len(tight._scenes) <= 1


def test_a_timm_encoder_gets_its_own_preprocessing():
    import timm
    from PIL import Image

    name, pixels = "resnet18.a1_in1k", torch.randint(256, (224, 224, 3), dtype=torch.uint8)
    network = timm.create_model(name, pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=network) | {"crop_pct": 1.0})
    encoder = build_encoder(VisionConfig(encoder=name), CPU)
    expected = network(transform(Image.fromarray(pixels.numpy()))[None])
    torch.testing.assert_close(encoder(pixels[None]), expected, atol=1e-4, rtol=1e-4)
    assert encoder.width == 512


def test_an_unknown_encoder_is_named():
    with pytest.raises(UserError, match=r"vision\.encoder=no_such_net"):
        build_encoder(VisionConfig(encoder="no_such_net"), CPU)
