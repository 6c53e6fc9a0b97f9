"""Image encoders turn (N, H, W, 3) uint8 RGB pictures into (N, D) features."""

import math
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from habitat_sdb.common.disk_cache import digest
from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.vision import VisionConfig
from habitat_sdb.data.angles import VIEWS
from habitat_sdb.vision.compiled import CompiledNetwork

# A CPU is fastest when a pass's activations stay in its cache.
_CPU_PIXELS_PER_PASS = 6 * 224 * 224
# The only batch sizes that are compiled for a GPU. Whole panoramas need no padding.
_GPU_BATCH_SIZES = 4 * VIEWS, VIEWS


class Encoder(nn.Module):
    width: int
    checksum: str | None = None  # of its weights
    dtype = torch.float32  # of its features

    def classify(self, features: Tensor) -> Tensor:
        """Returns the features' class logits. Without a classifier, the features' own dimensions serve as classes."""
        return features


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
    """A timm network without its classifier. It starts frozen, in float32 on the CPU."""

    def __init__(self, config: VisionConfig, pretrained: bool = True) -> None:
        import timm

        super().__init__()
        folder = Path(config.encoder).expanduser()
        try:
            # Building a network draws its first weights, which must not move the run's own random numbers.
            with torch.random.fork_rng(devices=[]):
                name = f"local-dir:{folder}" if folder.is_dir() else config.encoder
                self.network = timm.create_model(name, pretrained)
        except (RuntimeError, OSError, ValueError, KeyError) as error:
            raise UserError(
                f"Cannot load vision.encoder={config.encoder} ({str(error).splitlines()[0][:120]}). "
                "Give a pretrained timm model's name, a folder that timm saved, or `colours`."
            ) from error
        # Kept apart from the network's weights. A convolutional head is the same product.
        head = self.network.get_classifier()
        has_classes = not config.projected and hasattr(head, "weight") and "clip" not in config.encoder
        self._classifier = (head.weight.detach().flatten(1), head.bias) if has_classes else None
        if not config.projected:
            self.network.reset_classifier(0)
        self.width = self.network.num_classes or self.network.head_hidden_size
        self._pretrained_cfg = self.network.pretrained_cfg
        self._crop = config.centre_crop
        self.mean = nn.Buffer(255 * torch.tensor(self._pretrained_cfg["mean"]).view(3, 1, 1))
        self.std = nn.Buffer(255 * torch.tensor(self._pretrained_cfg["std"]).view(3, 1, 1))
        weights = (tensor.contiguous().view(-1).numpy().data for tensor in self.state_dict().values())
        self.checksum = digest(self._pretrained_cfg["architecture"], *weights)
        self.compiled: CompiledNetwork | None = None
        self.eval().requires_grad_(False)

    @torch.no_grad()
    def classify(self, features: Tensor) -> Tensor:
        if self._classifier is None:
            return features
        weight, bias = self._classifier
        return F.linear(features, weight.to(features), None if bias is None else bias.to(features))

    def prepare(self, pixels_NHW3: Tensor) -> Tensor:
        images = pixels_NHW3.permute(0, 3, 1, 2)
        size = list(self._pretrained_cfg["input_size"][1:])
        if self._crop:
            from torchvision.transforms.v2 import InterpolationMode, functional

            interpolation = InterpolationMode(self._pretrained_cfg["interpolation"].replace("random", "bilinear"))
            images = functional.resize(images, [math.floor(min(size) / self._crop)], interpolation)
            images = functional.center_crop(images, size)
        images = (images - self.mean) / self.std
        if self._pretrained_cfg.get("fixed_input_size") and list(images.shape[2:]) != size:
            images = F.interpolate(images, size, mode="bicubic", antialias=True)
        return images.to(next(self.network.parameters()).dtype)

    def forward(self, pixels_NHW3: Tensor) -> Tensor:
        images = self.prepare(pixels_NHW3)
        if images.is_cuda:
            return self.compiled(images, _GPU_BATCH_SIZES) if self.compiled else self.network(images)
        per_pass = max(_CPU_PIXELS_PER_PASS // images[0, 0].numel(), 1)
        if self.compiled:
            return self.compiled(images, [min(per_pass, VIEWS)])
        return torch.cat([self.network(few) for few in images.split(per_pass)])


def feature_dtype(device: torch.device) -> torch.dtype:
    """Returns bf16 where the hardware multiplies in it, and float32 where it would only be emulated."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.bfloat16 if native else torch.float32


def build_encoder(config: VisionConfig, device: torch.device) -> Encoder:
    """Returns the configured encoder, frozen and as fast as the device allows."""
    if config.encoder == "colours":
        return ColourEncoder()
    return for_inference(
        TimmEncoder(config), device, device.type == "cuda" if config.compile is None else config.compile
    )


def for_inference(encoder: TimmEncoder, device: torch.device, compile: bool) -> TimmEncoder:
    """Moves the encoder to the device, in the precision that is fastest there."""
    encoder.to(device)
    encoder.dtype = feature_dtype(device)
    encoder.network.to(encoder.dtype)
    if compile:
        encoder.compiled = CompiledNetwork(encoder.network)
    return encoder


def check_checksum(config: VisionConfig, found: str | None) -> None:
    if config.checksum and config.checksum != found:
        what = f"The features in {config.source}" if config.stored else f"The weights of {config.encoder}"
        raise UserError(
            f"{what} are not those that this run was trained with. "
            "Restore them; or add eval.other_pictures=true to evaluate, or vision.checksum=null to train a new run."
        )
