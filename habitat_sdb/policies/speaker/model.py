"""EnvDrop's speaker, which describes a path. Shapes: B paths, T steps, V views, L tokens, F evidence, H width."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from habitat_sdb.common.shapes import where_true
from habitat_sdb.configs.schema import Config
from habitat_sdb.configs.training import SpeakerConfig
from habitat_sdb.policies.base import Trainable, parameters_of
from habitat_sdb.policies.envdrop.parts import DotAttention
from habitat_sdb.policies.layers.dropout import Dropout, FeatureDropout
from habitat_sdb.policies.layers.recurrence import run_packed
from habitat_sdb.policies.tokenizer import InstructionTokenizer

_TOKENS_PER_WAIT = 8


class PathFeatures(NamedTuple):
    """What the speaker sees at each step of a path."""

    taken_BTF: Tensor  # the candidate taken at each step; zeros for the final stop
    views_BTVF: Tensor
    mask_BT: Tensor


class Speaker(Trainable):
    """An LSTM encoder and decoder from a path to an instruction.

    Unlike the reference, it keeps padding out of its LSTMs, so a description never depends on its batch.
    """

    def __init__(self, config: SpeakerConfig, vocabulary_size: int, feature_width: int) -> None:
        super().__init__()
        self.config = config
        width = config.width
        evidence_width = feature_width + config.angle_width
        self.dropout = Dropout(config.dropout)
        self.feature_dropout = FeatureDropout(config.feature_dropout)
        self.path_lstm = nn.LSTM(evidence_width, width // 2, batch_first=True, bidirectional=True)
        self.view_attention = DotAttention(width, evidence_width)
        self.post_lstm = nn.LSTM(width, width // 2, batch_first=True, bidirectional=True)
        self.words = nn.Embedding(vocabulary_size, config.word_width, padding_idx=0)
        self.word_lstm = nn.LSTM(config.word_width, width, batch_first=True)
        self.path_attention = DotAttention(width, width)
        self.vocabulary = nn.Linear(width, vocabulary_size)

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        return {
            "encoder": parameters_of(self.path_lstm, self.view_attention, self.post_lstm),
            "decoder": parameters_of(self.words, self.word_lstm, self.path_attention, self.vocabulary),
        }

    def clipped_groups(self) -> list[tuple[str, ...]]:
        return [("encoder",), ("decoder",)]

    def loss(self, path: PathFeatures, ids_BL: Tensor, mask_BL: Tensor) -> Tensor:
        """Returns the cross-entropy of each token after the first, and 0 for any padding."""
        states_BLH, _ = self._decode(ids_BL[:, :-1], self._encode(path), path.mask_BT, None)
        real_BL = mask_BL[:, 1:]
        logits = self.vocabulary(where_true(real_BL, states_BLH))
        loss = F.cross_entropy(logits, where_true(real_BL, ids_BL[:, 1:]), reduction="none")
        return loss.where(where_true(real_BL, real_BL), 0)

    @torch.no_grad()
    def generate(self, path: PathFeatures, tokenizer: InstructionTokenizer) -> list[str]:
        """Returns an instruction for each path, decoded greedily and without the unknown token."""
        path_BTH = self._encode(path)
        state = None
        first, last, unknown = tokenizer.special_ids()
        words = [torch.full((len(path_BTH), 1), first, device=path_BTH.device)]
        ended_B1 = torch.zeros_like(words[0], dtype=torch.bool)
        for length in range(self.config.max_tokens):
            if length % _TOKENS_PER_WAIT == 0 and ended_B1.all():
                break
            states_B1H, state = self._decode(words[-1], path_BTH, path.mask_BT, state)
            logits = self.vocabulary(states_B1H)
            logits[..., unknown] = -torch.inf
            words.append(logits.argmax(2).masked_fill(ended_B1, last))
            ended_B1 = words[-1] == last
        return tokenizer.decode(torch.cat(words, 1).tolist())

    def _encode(self, path: PathFeatures) -> Tensor:
        steps_BTH, _ = run_packed(self.path_lstm, path.taken_BTF, path.mask_BT)
        steps_BTH = self.dropout(steps_BTH)
        attended = self.view_attention(steps_BTH.flatten(0, 1)[:, None], path.views_BTVF.flatten(0, 1))
        outputs_BTH, _ = run_packed(self.post_lstm, self.dropout(attended.view_as(steps_BTH)), path.mask_BT)
        return self.dropout(outputs_BTH)

    def _decode(self, ids_BL: Tensor, path_BTH: Tensor, mask_BT: Tensor, state: tuple | None) -> tuple[Tensor, tuple]:
        outputs_BLH, after = self.word_lstm(self.dropout(self.words(ids_BL)), state)
        return self.dropout(self.path_attention(self.dropout(outputs_BLH), path_BTH, mask_BT)), after


def speaker_network(config: Config, tokenizer: InstructionTokenizer, feature_width: int) -> Speaker:
    """Returns a speaker with fresh weights."""
    return Speaker(config.speaker, tokenizer.vocabulary_size, feature_width)
