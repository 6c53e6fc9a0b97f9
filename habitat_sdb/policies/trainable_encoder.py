"""A policy that holds its own image encoder, so that training reaches it. Shapes: B episodes, V views."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.timing import stopwatch
from habitat_sdb.configs.vision import VisionConfig
from habitat_sdb.envs.observation import Observation
from habitat_sdb.policies.base import DetailT, Evidence, HistoryT, MemoryT, Policy
from habitat_sdb.policies.wrapper import Wrapper
from habitat_sdb.vision.encoders import TimmEncoder, check_checksum

_GROUP = "image_encoder"
_PANORAMAS_PER_PASS = {"cuda": 4, "cpu": 1}


class TrainableEncoder(Wrapper[HistoryT, DetailT, MemoryT]):
    """Encodes the observation's pixels for its backbone. Only the trained weights are part of its state.

    The encoder stays in evaluation mode, so that batch statistics never tie an episode to its batch.
    """

    def __init__(self, backbone: Policy[HistoryT, DetailT, MemoryT], config: VisionConfig) -> None:
        from timm.models import group_parameters

        super().__init__(backbone)
        self.replayable = False  # replaying would encode every panorama twice
        encoder = TimmEncoder(config)
        check_checksum(config, encoder.checksum)
        blocks = group_parameters(encoder.network, encoder.network.group_matcher(coarse=False))
        if config.tune > len(blocks):
            raise UserError(f"vision.tune must be at most {len(blocks)} for {config.encoder}; -1 trains all of it.")
        names = [name for _, block in sorted(blocks.items())[-max(config.tune, 0) :] for name in block]
        tuned = {name.replace(".", ":"): encoder.network.get_parameter(name).requires_grad_() for name in names}
        self.tuned = nn.ParameterDict(tuned)
        self._lr = config.tune_lr
        # Inside a tuple, the encoder and its frozen weights stay out of this module's state.
        self._unregistered = (encoder,)

    def encode_evidence(self, observation: Observation, history: HistoryT) -> tuple[Evidence[DetailT], HistoryT]:
        pixels_BVHW3 = observation.features_BVD
        encoder = self._unregistered[0]
        if encoder.mean.device != pixels_BVHW3.device:
            encoder.to(pixels_BVHW3.device)
        with stopwatch.section("encode"):
            # Only pixels wait for the backward pass: a rollout's activations would take a hundred gigabytes.
            passes = pixels_BVHW3.split(_PANORAMAS_PER_PASS[pixels_BVHW3.device.type])
            features_BVD = torch.cat([checkpoint(self._encode, part, use_reentrant=False) for part in passes])
        return self.backbone.encode_evidence(observation._replace(features_BVD=features_BVD), history)

    def _encode(self, pixels_BVHW3: Tensor) -> Tensor:
        with torch.autocast(pixels_BVHW3.device.type, torch.bfloat16, enabled=pixels_BVHW3.is_cuda):
            return self._unregistered[0](pixels_BVHW3.flatten(0, 1)).float().unflatten(0, pixels_BVHW3.shape[:2])

    def own_groups(self) -> dict[str, list[nn.Parameter]]:
        return {_GROUP: list(self.tuned.values())}

    def optimiser_overrides(self) -> dict[str, dict[str, float]]:
        return self.backbone.optimiser_overrides() | {_GROUP: {"lr": self._lr}}
