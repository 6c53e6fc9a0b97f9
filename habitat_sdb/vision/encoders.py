"""Frozen image encoders: (N, H, W, 3) uint8 RGB in, (N, D) features out."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.schema import VisionConfig


class Encoder(nn.Module):
    width: int


class ColourEncoder(Encoder):
    """A soft 6 x 6 x 6 colour histogram of the view's middle, where a candidate lies. It has no weights.

    Pixels count by their chroma, since the greys that every view shares would drown what tells rooms apart.
    """

    width = 216

    def forward(self, pixels_NHW3: Tensor) -> Tensor:
        margin = 3 * pixels_NHW3.size(2) // 8
        colour_3NP = pixels_NHW3[:, :, margin:-margin].flatten(1, 2).permute(2, 0, 1).contiguous() / 255
        levels_61 = torch.arange(6, device=colour_3NP.device)[:, None]
        red, green, blue = (1 - (5 * colour_3NP[:, :, None] - levels_61).abs_()).clamp_min_(0)
        chroma_N1P = (colour_3NP.amax(0) - colour_3NP.amin(0))[:, None]
        histogram = (red[:, :, None] * green[:, None]).flatten(1, 2) @ (blue * chroma_N1P).mT
        return F.layer_norm(histogram.flatten(1) / colour_3NP.size(2), (self.width,), eps=1e-8)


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
