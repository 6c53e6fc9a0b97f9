"""Frozen image encoders: (N, H, W, 3) uint8 RGB in, (N, D) features out."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.schema import VisionConfig


class Encoder(nn.Module):
    width: int


class ColourEncoder(Encoder):
    """Soft 4 x 4 x 4 colour histograms of the whole view and of its middle third. It has no weights."""

    width = 128

    def forward(self, pixels_NHW3: Tensor) -> Tensor:
        levels_4 = torch.arange(4, device=pixels_NHW3.device)
        channels_3N1WH = pixels_NHW3.permute(3, 0, 2, 1)[:, :, None].contiguous() * (3 / 255)
        red, green, blue = (1 - (channels_3N1WH - levels_4[:, None, None]).abs_()).clamp_min_(0).flatten(3)
        red_green_N16P = (red[:, :, None] * green[:, None]).flatten(1, 2)
        third = pixels_NHW3.size(2) // 3 * pixels_NHW3.size(1)
        histograms = [
            red_green_N16P[..., part] @ blue[..., part].mT / blue[..., part].size(-1)
            for part in (slice(None), slice(third, -third))
        ]
        return 8 * torch.cat(histograms, 1).flatten(1).sqrt()


class TimmEncoder(Encoder):
    def __init__(self, config: VisionConfig) -> None:
        import timm

        super().__init__()
        try:
            self.network = timm.create_model(config.encoder, pretrained=True, num_classes=0)
        except (RuntimeError, OSError, ValueError) as error:
            raise UserError(
                f"Cannot load vision.encoder={config.encoder} ({str(error).splitlines()[0][:120]}). "
                "Give a pretrained timm model's name, or `colours`."
            ) from error
        trained = self.network.pretrained_cfg
        self.size = tuple(trained["input_size"][1:]) if trained.get("fixed_input_size") else None
        self.width = self.network.head_hidden_size
        self.mean = nn.Buffer(255 * torch.tensor(trained["mean"]).view(3, 1, 1))
        self.std = nn.Buffer(255 * torch.tensor(trained["std"]).view(3, 1, 1))

    def forward(self, pixels_NHW3: Tensor) -> Tensor:
        images = (pixels_NHW3.permute(0, 3, 1, 2) - self.mean) / self.std
        if self.size and images.shape[2:] != self.size:
            images = F.interpolate(images, self.size, mode="bicubic", antialias=True)
        return self.network(images.to(next(self.network.parameters()).dtype))


def feature_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def build_encoder(config: VisionConfig, device: torch.device) -> Encoder:
    if config.encoder == "colours":
        return ColourEncoder()
    encoder = TimmEncoder(config)
    encoder.network.to(feature_dtype(device))
    return encoder.to(device).eval().requires_grad_(False)
