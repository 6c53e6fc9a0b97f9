import numpy as np
import pytest
import timm
import torch
from PIL import Image

from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.loading import load_config
from habitat_sdb.configs.vision import VisionConfig
from habitat_sdb.vision.encoders import TimmEncoder, build_encoder, feature_dtype
from tests.helpers import CPU


@pytest.mark.parametrize(("size", "crop"), [((224, 224), None), ((640, 480), 0.9), ((640, 480), 1.0)])
def test_a_timm_encoder_gets_its_own_preprocessing(size, crop):
    name = "resnet18.a1_in1k"
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(30, 40, 3), dtype=np.uint8)).resize(size)
    network = timm.create_model(name, pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=network) | {"crop_pct": crop or 1.0})
    vision, pixels = VisionConfig(encoder=name, width=size[0], height=size[1], crop=crop), torch.tensor(np.array(image))
    with torch.no_grad():
        expected = network(transform(image)[None])
        torch.testing.assert_close(TimmEncoder(vision)(pixels[None]), expected, atol=0.02, rtol=0)
        assert torch.cosine_similarity(build_encoder(vision, CPU)(pixels[None]).float(), expected) > 0.995


@pytest.mark.parametrize(
    ("preset", "width"), [("vit_b16", 768), ("resnet152", 2048), ("clip_b16", 768), ("clip_b32", 512)]
)
def test_each_preset_names_real_weights_and_has_its_papers_width(preset, width):
    vision = load_config("duet_r2r", [f"vision={preset}", "vision.source=skybox"]).vision
    with torch.device("meta"):
        network = timm.create_model(vision.encoder)
    assert timm.get_pretrained_cfg(vision.encoder).hf_hub_id and vision.camera == (640, 480, 60)
    assert (network.num_classes if vision.projected else network.head_hidden_size) == width


def test_an_unknown_encoder_is_named():
    with pytest.raises(UserError, match=r"vision\.encoder=no_such_net"):
        build_encoder(VisionConfig(encoder="no_such_net"), CPU)


def test_a_gpu_that_only_emulates_bf16_encodes_in_float32(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    assert feature_dtype(torch.device("cuda", 0)) == torch.float32


def test_vit_b16_is_the_network_that_duets_features_came_from():
    for vision in (load_config("duet_r2r", ["vision=vit_b16"]).vision, VisionConfig()):
        assert timm.get_pretrained_cfg(vision.encoder).url.endswith("jx_vit_base_p16_224-80ecf9dd.pth")
