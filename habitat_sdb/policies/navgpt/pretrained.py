"""The parts of the vision-language model, from `transformers`: pretrained, or fresh and small."""

import copy
import re
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import nn

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.hub import model_file
from habitat_sdb.policies.layers.cpu_kernels import Linear
from habitat_sdb.policies.navgpt.config import NavGptConfig

_HEAD_WIDTH = 64


class QFormerBridge(nn.Module):
    """The Q-Former and its projection, which turn a picture's tokens into T5's. The first stage trains only this."""

    def __init__(self, queries: torch.Tensor, picture_norm: nn.Module, qformer: Any, projection: nn.Module) -> None:
        super().__init__()
        self.queries = nn.Parameter(queries)
        self.picture_norm = picture_norm
        self.qformer = qformer
        self.projection = projection

    def forward(self, pictures_XPD: torch.Tensor, ids_XL: torch.Tensor, mask_XL: torch.Tensor) -> torch.Tensor:
        queries_XQH = self.queries.expand(len(ids_XL), -1, -1)
        states = self.qformer(
            ids_XL,
            attention_mask=nn.functional.pad(mask_XL, (queries_XQH.size(1), 0), value=True),
            query_embeds=queries_XQH,
            encoder_hidden_states=self.picture_norm(pictures_XPD.float()),
        ).last_hidden_state
        return self.projection(states[:, : queries_XQH.size(1)])


class Parts(NamedTuple):
    """The networks of the vision-language model. Without InstructBLIP there is no vision model."""

    bridge: QFormerBridge
    t5: Any
    vision: Any = None  # takes normalised pixels
    qformer_tokenizer: str | None = None


def build_parts(config: NavGptConfig, vocabulary_size: int, feature_width: int) -> Parts:
    """Returns InstructBLIP's parts, or else a fresh Q-Former with a pretrained or a fresh T5."""
    try:
        import transformers
    except ImportError as error:
        raise UserError("NavGPT-2 needs transformers. Install this package with its `navgpt` extra.") from error
    if config.blip:
        blip = _downloaded("InstructBlipForConditionalGeneration", config.blip)
        vision = _without_last_norm(blip)
        bridge = QFormerBridge(blip.query_tokens.data, blip.last_norm, blip.qformer, blip.language_projection)
        tokenizer = model_file(config.blip, "qformer_tokenizer/tokenizer.json").read_text("utf-8")
        return Parts(copy.deepcopy(bridge).float(), blip.language_model, vision, tokenizer)

    if config.language_model:
        t5 = _downloaded("T5ForConditionalGeneration", config.language_model)
    else:
        sizes = {"d_model": config.language_width, "d_kv": config.language_width // 2, "d_ff": config.language_width}
        settings = transformers.T5Config(vocab_size=vocabulary_size, num_layers=1, num_heads=2, **sizes)
        t5 = transformers.T5ForConditionalGeneration(settings)
    width = config.qformer_width
    qformer = transformers.InstructBlipQFormerModel(
        transformers.InstructBlipQFormerConfig(
            vocab_size=vocabulary_size,
            hidden_size=width,
            num_hidden_layers=config.qformer_layers,
            num_attention_heads=1 if width % _HEAD_WIDTH else width // _HEAD_WIDTH,
            intermediate_size=4 * width,
            encoder_hidden_size=feature_width,
        )
    )
    projection = Linear(width, t5.config.d_model)
    with torch.no_grad():
        # Untrained, it must still pass pictures on, and at the scale of the language model's own word embeddings.
        for name, weight in qformer.named_parameters():
            if re.search(r"crossattention\.(attention\.value|output\.dense)\.weight", name):
                weight.normal_(std=2 * weight.size(1) ** -0.5)
        projection.weight.normal_(std=float(t5.shared.weight.float().std()) * width**-0.5)
    return Parts(
        QFormerBridge(torch.randn(1, config.queries, width), nn.LayerNorm(feature_width), qformer, projection), t5
    )


def _without_last_norm(blip: Any) -> nn.Module:
    """Returns the vision model without its last norm, which the first stage trains as part of the bridge."""
    if not hasattr(blip, "last_norm"):
        blip.last_norm = blip.vision_model.post_layernorm
        blip.vision_model.post_layernorm = nn.Identity()
    return blip.vision_model


@lru_cache(2)
def _downloaded(kind: str, name: str) -> Any:
    """Returns a frozen pretrained model. The whole process shares one copy."""
    import transformers

    try:
        settings = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        language = getattr(settings, "text_config", settings)
        if language.model_type != "t5":
            raise ValueError(f"its language model is {language.model_type}, not T5")
        language.dense_act_fn = "gelu" if language.is_gated_act else language.dense_act_fn  # as in the reference
        with torch.random.fork_rng(devices=[]):
            return getattr(transformers, kind).from_pretrained(name, config=settings).eval().requires_grad_(False)
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(
            f"Cannot load the model '{name}' ({str(error).splitlines()[0][:120]}). "
            "Check the name and the network, or give a local folder."
        ) from error
