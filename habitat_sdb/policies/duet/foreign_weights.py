"""The one place that knows what other projects call the weights of DUET and its descendants."""

import re
from collections.abc import Mapping
from functools import partial
from typing import cast

from safetensors.torch import load_file
from torch import Tensor, nn

from habitat_sdb.common.hub import weights_file
from habitat_sdb.policies.foreign import load_renamed, read_pickled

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
    (r"^panorama\.object_picture\.0", "panorama.obj_linear"),
    (r"^panorama\.object_picture\.1", "panorama.obj_layer_norm"),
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
    (r"^object_head", "og_head.net"),
)

_GOAT = (
    (r"^text\.doors\.(direction|landmark|front)\.attention", r"lang_encoder.z_\1_cross_attn.attention"),
    (r"^text\.doors\.(direction|landmark|front)\.projection", r"lang_encoder.z_\1_linear"),
    (r"^text\.doors\.(direction|landmark|front)\.norm", r"lang_encoder.z_\1_ln"),
    (r"z_direction_cross", "z_direc_cross"),
    (r"z_direction", "z_direct"),
    (r"z_landmark", "z_landm"),
    (r"^text\.gate\.", "lang_encoder.instr_"),
    (r"^text\.adjusted_norm", "lang_encoder.z_concat_layernorm"),
    (r"^(local|global)_door\.own", r"front_\1_encoder.ll_self_attn.attention"),
    (r"^(local|global)_door\.across", r"front_\1_encoder.lg_cross_attn.attention"),
    (r"^(local|global)_door\.norm", r"front_\1_encoder.ln"),
    (r"^(local|global)_door\.gate", r"front_\1_encoder"),
    (r"([._])adjusted\.", r"\1aug_linear."),
    (r"([._])original\.", r"\1ori_linear."),
    (r"^panorama\.room\.0", "panorama.do_img_before_linear"),
    (r"^panorama\.room\.1", "panorama.do_img_layer_norm"),
    (r"^panorama\.after_room", "panorama.do_img_after_linear"),
    (r"^panorama\.after_view", "panorama.img_after_linear"),
    (r"^panorama\.adjusted_norm", "panorama.do_img_concat_layernorm"),
    (r"^panorama\.object_picture\.0", "panorama.obj_reverie_linear"),
    (r"^panorama\.object_picture\.1", "panorama.obj_reverie_layer_norm"),
    (r"^panorama\.names", "panorama.obj_name_linear"),
    (r"^panorama\.salience", "panorama.adaptive_pano_attn"),
    (r"^poolers\.0", "gmap_pooler.dense"),
    (r"^poolers\.1", "vp_pooler.dense"),
    (r"^poolers\.2", "txt_pooler.dense"),
    (r"^memory\.0", "local_his_map"),
    (r"^memory\.1", "local_his_ln"),
    (r"^pooling\.(local|global)\.attention", r"\1_encoder.tim_self_encoder.attention"),
    (r"^pooling\.(\w+)\.transform\.0", r"tim_\1_head.dense"),
    (r"^pooling\.(\w+)\.transform\.2", r"tim_\1_head.LayerNorm"),
    (r"^pooling\.(\w+)\.query", r"tim_\1_attn"),
    (r"^tim_text", "tim_txt"),
    (r"_encoder\.reading\.(\d+)", r"_encoder.encoder.crossattention.\1.crossattention.attention"),
    (r"_encoder\.layers", "_encoder.encoder.crossattention"),
    *_DUET,
    (r"(_attn|\.crossattention|_self_encoder)\.attention\.", r"\1."),
)
_NAVGPT = (
    (r"^candidates\.per_token", "img_embeddings.vp_proj"),
    (r"^candidates\.merge", "img_embeddings.token_merge"),
    (r"^candidates\.modalities", "img_embeddings.token_type_embeddings"),
    (r"^candidates", "panorama"),
    *_DUET,
    (r"^global_encoder\.encoder", "policy.global_encoder"),
    (r"^global_encoder", "policy"),
    (r"^global_sap", "policy.global_sap"),
)
# METER's text layers are RoBERTa's, and its image-side cross layers go into both of GOAT's branches.
_METER = (
    (r"^host\.", ""),
    *_GOAT,
    (r"^lang_encoder\.layer", "encoder.layer"),
    (r"^(local|global)_encoder\.encoder\.crossattention", "cross_modal_image_layers"),
)

# From the reference DUET's names, and our pretraining heads', to LXMERT's, whose first layers are BERT's.
_LXMERT = (
    (r"^host\.", ""),
    (r"^heads\.(local|global)_text", "language"),
    (r"^heads\.words\.0", "cls.predictions.transform.dense"),
    (r"^heads\.words\.2", "cls.predictions.transform.LayerNorm"),
    (r"^word_bias", "cls.predictions.bias"),
    *_DUET,
    (r"^language\.(\d+)\.attention", r"encoder.x_layers.\1.lang_self_att"),
    (r"^language\.(\d+)\.intermediate", r"encoder.x_layers.\1.lang_inter"),
    (r"^language\.(\d+)\.output", r"encoder.x_layers.\1.lang_output"),
    (r"^lang_encoder|^(local|global)_encoder\.encoder", "encoder"),
)
_ONLY_IN_PRETRAINING = r"^(mlm_head|image_classifier|obj_classifier)\.|\.lang_(self_att|inter|output)\.|position_ids$"
_ONLY_IN_GOATS_FINE_TUNING = r"door|^poolers|^memory|room|after_|gate|adjusted"
_UNUSED_BY_GOAT = (
    r"^(front_txt_encoder|tim_|temperature)"
    r"|\.(z_txt_linear|concat_linear|do_img_attn|tim_self_encoder|lang_self_attn)\."
)


def _renamed(rules: tuple, name: str) -> list[str]:
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return list(dict.fromkeys(name.replace("{key,value}", part) for part in ("key", "value")))


def load_language_model(policy: nn.Module, model: str, family: str = "duet") -> None:
    """BERT's or RoBERTa's embeddings and first layers. LXMERT's or METER's cross layers also go into both branches."""
    path = weights_file(model)
    saved = load_file(path) if path.suffix == ".safetensors" else read_pickled(path)
    weights = {
        re.sub(r"^(module\.)?(bert\.|lxmert\.|roberta\.|text_transformer\.)?", "", name)
        .replace("Norm.gamma", "Norm.weight")
        .replace("Norm.beta", "Norm.bias"): value
        for name, value in cast(Mapping, saved.get("state_dict", saved)).items()
    }
    optional = [
        part for part in ("encoder.x_layers.", "cls.predictions.") if any(name.startswith(part) for name in weights)
    ]
    # BERT's word predictor was trained on a text layer's outputs, not on the sum of two cross-modal branches.
    taken = ("embeddings.", "encoder.layer.", *(optional if "encoder.x_layers." in optional else ()))
    if family == "goat":
        crossed = any(name.startswith("cross_modal_image_layers.") for name in weights)
        taken = ("embeddings.", "encoder.layer.", *["cross_modal_image_layers."] * crossed)

    def their_names(ours: str) -> list[str]:
        return [name for name in _renamed(_METER if family == "goat" else _LXMERT, ours) if name.startswith(taken)]

    load_renamed(policy, weights, their_names, f"policy.bert={model}", may_be_unused=bool)


def load_reference_duet(policy: nn.Module, weights: Mapping[str, Tensor], source: str = "The state dict") -> None:
    """A state dict of the reference implementation's network, without the `vln_bert.` prefix."""
    load_renamed(policy, _split(weights), partial(_renamed, _DUET), source, partial(re.search, _ONLY_IN_PRETRAINING))


def load_reference_goat(policy: nn.Module, weights: Mapping[str, Tensor], source: str = "The state dict") -> None:
    """A fine-tuned file lacks the pooling heads, and a pretraining file the adjustments and the memory."""
    weights = {name.replace("img_self_encoder", "pano_encoder"): value for name, value in _split(weights).items()}
    with_objects = "img_embeddings.obj_reverie_linear.weight" in weights
    fine_tuned = "tim_txt_attn" not in weights
    unused = [
        _UNUSED_BY_GOAT,
        _ONLY_IN_PRETRAINING,
        r"\.z_front_" if with_objects else r"^img_embeddings\.(nav_type_embedding|layer_norm)|^og_head",
    ]

    def their_names(ours: str) -> list[str]:
        names = _renamed(_GOAT, ours)
        optional = re.search(r"^pooling\." if fine_tuned else _ONLY_IN_GOATS_FINE_TUNING, ours)
        return [] if "dictionar" in ours or (optional and names[0] not in weights) else names

    load_renamed(policy, weights, their_names, source, partial(re.search, "|".join(unused)))


def load_reference_navgpt(policy: nn.Module, weights: Mapping[str, Tensor], source: str = "The state dict") -> None:
    """The policy network. The Q-Former has a file of its own."""

    def their_names(ours: str) -> list[str]:
        return [] if ours.startswith("language.") else _renamed(_NAVGPT, ours)

    load_renamed(
        policy, _split(weights), their_names, source, partial(re.search, r"^llm\.|\.nav_type_embedding|\.lang_")
    )


def _split(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """PyTorch's own attention keeps its three projections as one."""
    split = {name: value for name, value in weights.items() if ".in_proj_" not in name}
    for name in weights.keys() - split.keys():
        for part, chunk in zip(("query", "key", "value"), weights[name].chunk(3), strict=True):
            split[name.replace("in_proj_", f"{part}.")] = chunk
    return split
