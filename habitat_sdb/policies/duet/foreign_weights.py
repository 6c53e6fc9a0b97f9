"""The one place that knows what BERT's and the reference DUET's weights are called."""

import re
from collections.abc import Mapping

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from habitat_sdb.common.errors import UserError, name_a_few
from habitat_sdb.common.hub import model_file

# Applied in turn to one of our names. `{key,value}` marks two tensors that we keep as one.
_BLOCKS = (
    (r"\.attention\.layer\.(query|key_value)", r".attention.self.\1"),
    (r"\.(attention|visual_attention)\.layer\.output", r".\1.output.dense"),
    (r"\.(attention|visual_attention)\.norm", r".\1.output.LayerNorm"),
    (r"\.visual_attention\.layer", ".visual_attention.att"),
    (r"\.feedforward\.layer\.expand", ".intermediate.dense"),
    (r"\.feedforward\.layer\.output", ".output.dense"),
    (r"\.feedforward\.norm", ".output.LayerNorm"),
    (r"key_value", "{key,value}"),
)
_BERT = (
    (r"^words", "embeddings.word_embeddings"),
    (r"^positions", "embeddings.position_embeddings"),
    (r"^modalities", "embeddings.token_type_embeddings"),
    (r"^norm", "embeddings.LayerNorm"),
    (r"^layers", "encoder.layer"),
    *_BLOCKS,
)
_DUET = (
    (r"^text\.", ""),
    (r"_encoder\.reading\.(\d+)", r"_encoder.encoder.x_layers.\1.visual_attention"),
    (r"_encoder\.layers", "_encoder.encoder.x_layers"),
    *_BERT,
    (r"^encoder", "lang_encoder"),
    (r"(x_layers\.\d+)\.attention", r"\1.visn_self_att"),
    (r"(x_layers\.\d+)\.intermediate", r"\1.visn_inter"),
    (r"(x_layers\.\d+)\.output", r"\1.visn_output"),
    (r"^panorama\.picture\.0", "panorama.img_linear"),
    (r"^panorama\.picture\.1", "panorama.img_layer_norm"),
    (r"^panorama\.location\.0", "panorama.loc_linear"),
    (r"^panorama\.location\.1", "panorama.loc_layer_norm"),
    (r"^panorama\.kinds", "panorama.nav_type_embedding"),
    (r"^panorama\.norm", "panorama.layer_norm"),
    (r"^panorama\.final_norm", "panorama.pano_encoder.norm"),
    (r"^panorama\.layers", "panorama.pano_encoder.layers"),
    (r"^(panorama.*)\.attention\.output", r"\1.self_attn.out_proj"),
    (r"^(panorama.*)\.attention\.", r"\1.self_attn."),
    (r"attention_norm", "norm1"),
    (r"feedforward_norm", "norm2"),
    (r"feedforward\.expand", "linear1"),
    (r"feedforward\.output", "linear2"),
    (r"^panorama", "img_embeddings"),
    (r"^local_position", "local_encoder.vp_pos_embeddings"),
    (r"^global_position", "global_encoder.gmap_pos_embeddings"),
    (r"^global_steps", "global_encoder.gmap_step_embeddings"),
    (r"^distance_bias", "global_encoder.sprel_linear"),
    (r"^(local|global)_head", r"\1_sap_head.net"),
    (r"^fusion_head", "sap_fuse_linear.net"),
)


def load_bert(text_encoder: nn.Module, model: str) -> None:
    """BERT's embeddings and first layers."""
    weights = {
        name.removeprefix("bert.").replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias"): value
        for name, value in load_file(model_file(model, "model.safetensors")).items()
    }
    _load(text_encoder, weights, _BERT, f"policy.bert={model}")


def load_reference_duet(policy: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """A state dict of the reference implementation's network, without the `vln_bert.` prefix."""
    split = dict(weights)
    for name, value in weights.items():
        if ".in_proj_" in name:
            for part, chunk in zip(("query", "key", "value"), value.chunk(3), strict=True):
                split[name.replace("in_proj_", f"{part}.")] = chunk
    _load(policy, split, _DUET, "The reference DUET's state dict")


def _load(module: nn.Module, weights: Mapping[str, Tensor], rules: tuple, source: str) -> None:
    state, missing = {}, []
    for ours, own in module.state_dict().items():
        theirs = ours
        for pattern, replacement in rules:
            theirs = re.sub(pattern, replacement, theirs)
        parts = list(dict.fromkeys(theirs.replace("{key,value}", part) for part in ("key", "value")))
        if absent := [part for part in parts if part not in weights]:
            missing += absent
            continue
        state[ours] = torch.cat([weights[part] for part in parts])
        if state[ours].shape != own.shape:
            shapes = f"{tuple(state[ours].shape)}, where this policy's size needs {tuple(own.shape)}"
            raise UserError(f"{source} has {theirs} of shape {shapes}. Match the sizes, or set it to null.")
    if missing:
        raise UserError(f"{source} lacks {name_a_few(missing)}.")
    module.load_state_dict(state)
