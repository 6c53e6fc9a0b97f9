"""DUET with the heads that only pretraining uses. Shapes: B episodes, L text tokens, N evidence, H width."""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from habitat_sdb.common.shapes import where_true
from habitat_sdb.configs.schema import Config
from habitat_sdb.configs.training import PretrainConfig
from habitat_sdb.policies.base import Evidence, Instruction
from habitat_sdb.policies.duet.encoders import CrossEncoder, scoring_head
from habitat_sdb.policies.duet.policy import Duet, DuetDetail
from habitat_sdb.policies.layers.packing import Packing
from habitat_sdb.policies.layers.transformer import BERT_EPS, BertLayer, initialise
from habitat_sdb.policies.model import build_policy
from habitat_sdb.policies.tokenizer import InstructionTokenizer
from habitat_sdb.policies.wrapper import Wrapper


class Pretraining(Wrapper):
    """A DUET with heads for masked words and masked regions. It navigates as that DUET does."""

    outlives_its_run = False

    def __init__(self, backbone: Duet, config: PretrainConfig) -> None:
        super().__init__(backbone)
        sizes = backbone.config
        width = sizes.width
        self.heads = nn.ModuleDict()
        for branch in ("local", "global"):
            self.heads[f"{branch}_text"] = nn.ModuleList(
                BertLayer(*sizes.layer_sizes) for _ in range(sizes.cross_layers)
            )
        self.heads["words"] = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width, eps=BERT_EPS))
        self.heads["view_classes"] = scoring_head(width, width, config.view_classes)
        if backbone.panorama.object_picture:
            self.heads["object_classes"] = scoring_head(width, width, config.object_classes)
        self.word_bias = nn.Parameter(torch.zeros(backbone.text.words.num_embeddings))
        initialise(self.heads)

    @property
    def duet(self) -> Duet:
        """The backbone, which is a DUET or a GOAT."""
        return cast(Duet, self.backbone)

    def own_groups(self) -> dict[str, list[nn.Parameter]]:
        return {"pretraining": [self.word_bias, *self.heads.parameters()]}

    def load_pretrained(self) -> None:
        self.duet.load_language_model(self)

    def word_logits(self, instruction: Instruction, evidence: Evidence[DuetDetail], masked_BL: Tensor) -> Tensor:
        """Returns the masked tokens' logits over the vocabulary, from the text's attention to both branches' inputs."""
        duet = self.duet
        gmap = evidence.detail.gmap
        local_BLH = self._text_branch(
            "local_text", duet.local_encoder, instruction, evidence.tokens_BNH, evidence.mask_BN
        )
        global_BLH = self._text_branch("global_text", duet.global_encoder, instruction, gmap.tokens_BMH, gmap.mask_BM)
        states_NH = self.heads["words"](where_true(masked_BL, local_BLH + global_BLH))
        return F.linear(states_NH, duet.text.words.weight, self.word_bias).float()

    def _text_branch(
        self, name: str, encoder: CrossEncoder, instruction: Instruction, tokens_BNH: Tensor, mask_BN: Tensor
    ) -> Tensor:
        """Runs a branch the other way round: the text attends to its tokens, through the same cross-attention."""
        text = Packing(instruction.mask_BL, encoder.width)
        source = Packing(mask_BN, encoder.width)
        text_TH = text.pack(instruction.tokens_BLH)
        cache = encoder.keys_and_values(source.pack(tokens_BNH), source)
        layers = cast(nn.ModuleList, self.heads[name])
        for cross_attention, layer, key_value_BNH in zip(encoder.cross_attention, layers, cache, strict=True):
            text_TH = layer(cross_attention(text_TH, text, key_value_BNH, source.bias), text, text.bias)
        return text.unpack(text_TH)

    def class_logits(self, tokens_TH: Tensor, of_objects: bool) -> Tensor:
        """Returns the class logits of masked views or objects. Objects as wide as the views share their head."""
        name = "object_classes" if of_objects and "object_classes" in self.heads else "view_classes"
        return self.heads[name](tokens_TH).float()


def pretraining_network(config: Config, tokenizer: InstructionTokenizer, feature_width: int) -> Pretraining:
    """Returns the configured policy with pretraining's heads around it."""
    return Pretraining(cast(Duet, build_policy(config, tokenizer, feature_width)), config.pretrain)
