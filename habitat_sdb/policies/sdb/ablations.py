"""The paper's stand-ins for the shift generator and the controller (Table V). Shapes: B episodes, K hypotheses."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from habitat_sdb.common.randomness import NOISE_STREAM, SLOT_STREAM, uniform
from habitat_sdb.configs.schema import SdbConfig
from habitat_sdb.policies.base import Evidence, Instruction
from habitat_sdb.policies.sdb.selection import Hypotheses


class NoiseShifts(nn.Module):
    """Shifts the instruction by Gaussian noise, in place of `ShiftGenerator`. It has no weights."""

    def __init__(self, config: SdbConfig) -> None:
        super().__init__()
        self.config = config

    def zero_output_layers(self) -> None:
        """Does nothing, since there are no layers."""

    def prepare(self, normed_BLH: Tensor) -> tuple[Tensor, ...]:
        """Returns nothing, since the noise does not depend on the instruction."""
        return ()

    def forward(
        self, instruction: Instruction, evidence: Evidence, step_B: Tensor, seed_B: Tensor
    ) -> tuple[Tensor, None]:
        """Returns fresh noise for each slot but the anchor, (B, K - 1, L, H), and no query offsets."""
        _, length, width = instruction.tokens_BLH.shape
        draws = uniform(seed_B, step_B, NOISE_STREAM, (length, self.config.hypotheses - 1, width))
        return self.config.noise_std * torch.special.ndtri(draws).transpose(1, 2), None


class RandomSelector(nn.Module):
    """Selects a slot by chance, in place of `Controller`. It has no weights, and also serves when K is 1."""

    needs_logits = False
    cue_count = 0

    def weigh(self, hypotheses: Hypotheses, step_B: Tensor, seed_B: Tensor) -> tuple[Tensor, None]:
        """Returns one-hot weights, (B, K), and no cues."""
        count = hypotheses.descriptor_BKH.size(1)
        slot_B = (uniform(seed_B, step_B, SLOT_STREAM) * count).long()
        return F.one_hot(slot_B.clamp_max(count - 1), count).float(), None

    def smooth(self, average_BK: Tensor, weight_BK: Tensor) -> Tensor:
        """Returns the weights as they are, since a random choice has no moving average."""
        return weight_BK
