"""DUET with the heads that only pretraining uses. Shapes: B episodes, L text tokens, N evidence, H width."""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from habitat_sdb.common.shapes import where_true
from habitat_sdb.configs.schema import Config
from habitat_sdb.configs.training import PretrainConfig
from habitat_sdb.policies.base import Evidence, Instruction
from habitat_sdb.policies.duet.encoders import scoring_head
from habitat_sdb.policies.duet.foreign_weights import load_language_model
from habitat_sdb.policies.duet.policy import Duet
from habitat_sdb.policies.layers.packing import Packing
from habitat_sdb.policies.layers.transformer import BERT_EPS, BertLayer, PostNorm, initialise
from habitat_sdb.policies.model import build_policy
from habitat_sdb.policies.tokenizer import InstructionTokenizer
from habitat_sdb.policies.wrapper import Wrapper


class Pretraining(Wrapper):
    """It navigates as its DUET does."""

    outlives_its_run = False

    def __init__(self, backbone: Duet, config: PretrainConfig) -> None:
        super().__init__(backbone)
        own = backbone.config
        width = backbone.config.width
        self.heads = nn.ModuleDict()
        for branch in ("local", "global"):
            self.heads[f"{branch}_text"] = nn.ModuleList(BertLayer(*own.layer_sizes) for _ in range(own.cross_layers))
        self.heads["words"] = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width, eps=BERT_EPS))
        self.heads["view_classes"] = scoring_head(width, width, config.view_classes)
        if backbone.panorama.object_picture:
            self.heads["object_classes"] = scoring_head(width, width, config.object_classes)
        self.word_bias = nn.Parameter(torch.zeros(backbone.text.words.num_embeddings))
        initialise(self.heads)

    @property
    def duet(self) -> Duet:
        return cast(Duet, self.backbone)

    def own_groups(self) -> dict[str, list[nn.Parameter]]:
        return {"pretraining": [self.word_bias, *self.heads.parameters()]}

    def load_pretrained(self) -> None:
        if self.duet.config.bert:
            load_language_model(self, self.duet.config.bert, self.duet.config.name)

    def word_logits(self, instruction: Instruction, evidence: Evidence, asked_BL: Tensor) -> Tensor:
        """For the tokens asked about. Here the text reads each branch's inputs, through that branch's attention."""
        duet = self.duet
        slots = evidence.detail.fusion_BM1C.size(1)
        text = Packing(instruction.mask_BL, duet.config.width)
        outputs = []
        for name, encoder, span in (
            ("local_text", duet.local_encoder, slice(-slots)),
            ("global_text", duet.global_encoder, slice(-slots, None)),
        ):
            seen = Packing(evidence.mask_BN[:, span], duet.config.width)
            text_TH = text.pack(instruction.tokens_BLH)
            read = encoder.read(seen.pack(evidence.tokens_BNH[:, span]), seen)
            for reading, layer, key_value in zip(
                encoder.reading, cast(nn.ModuleList, self.heads[name]), read, strict=True
            ):
                text_TH = layer(cast(PostNorm, reading)(text_TH, text, key_value, seen.bias), text, text.bias)
            outputs.append(where_true(asked_BL, text.unpack(text_TH)))
        return F.linear(self.heads["words"](outputs[0] + outputs[1]), duet.text.words.weight, self.word_bias).float()

    def class_logits(self, tokens_TH: Tensor, of_objects: bool) -> Tensor:
        return self.heads["object_classes" if of_objects and "object_classes" in self.heads else "view_classes"](
            tokens_TH
        ).float()


def pretraining_network(config: Config, tokenizer: InstructionTokenizer, feature_width: int) -> Pretraining:
    return Pretraining(cast(Duet, build_policy(config, tokenizer, feature_width)), config.pretrain)
