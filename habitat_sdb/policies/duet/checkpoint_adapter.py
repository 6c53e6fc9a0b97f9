"""Loading the weights of VLN-DUET, of ScaleVLN's DUET, and of the language models that DUET starts from."""

import re
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor, nn

from habitat_sdb.common.hub import weights_file
from habitat_sdb.configs.schema import Config
from habitat_sdb.policies.checkpoint_adapter import (
    CheckpointAdapter,
    Release,
    Rules,
    Weights,
    below,
    load_renamed,
    read_pickled,
    renamed,
)

_HEAD_WIDTH = 64
_SOON_OBJECT_WIDTH = 2048
_CROSS_LAYERS = "local_encoder.encoder.x_layers"
# ScaleVLN's network is DUET's on CLIP features. These are the files that it is evaluated on, by their width.
_SCALEVLN_FEATURES = {512: "clip_vit-b16_mp3d_original.hdf5", 1024: "clip_vit-h14_mp3d_original.hdf5"}
_SCALEVLN_REVERIE = {
    "vision.objects": "obj_gtmax_timm_imagenet_vitb16",
    "policy.max_tokens": 100,
    "policy.max_objects": 50,
}

# From our weights' stored names to the reference's.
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
DUET_NAMES = (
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
# From our names, and our pretraining heads', to LXMERT's, whose first layers are BERT's.
_LXMERT = (
    (r"^host\.", ""),
    (r"^heads\.(local|global)_text", "language"),
    (r"^heads\.words\.0", "cls.predictions.transform.dense"),
    (r"^heads\.words\.2", "cls.predictions.transform.LayerNorm"),
    (r"^word_bias", "cls.predictions.bias"),
    *DUET_NAMES,
    (r"^language\.(\d+)\.attention", r"encoder.x_layers.\1.lang_self_att"),
    (r"^language\.(\d+)\.intermediate", r"encoder.x_layers.\1.lang_inter"),
    (r"^language\.(\d+)\.output", r"encoder.x_layers.\1.lang_output"),
    (r"^lang_encoder|^(local|global)_encoder\.encoder", "encoder"),
)
# The reference's fine-tuning drops these too. Only ScaleVLN's REVERIE pretraining has token_type_embedding.
ONLY_IN_PRETRAINING = (
    r"^(mlm_head|image_classifier|obj_classifier|token_type_embedding)\.|\.lang_(self_att|inter|output)\.|position_ids$"
)


class DuetAdapter(CheckpointAdapter):
    """Opens VLN-DUET's and ScaleVLN's checkpoints, fine-tuned or pretrained."""

    family = "DUET"

    def own_weights(self, saved: Weights) -> Weights | None:
        weights = vln_bert_weights(saved)
        return weights if any(name.startswith(_CROSS_LAYERS) for name in weights) else None

    def describe(self, weights: Weights, path: Path) -> Release:
        settings = dual_scale_sizes(weights, _CROSS_LAYERS, "visn_inter")
        feature_width = weights["img_embeddings.img_linear.weight"].size(1)
        benchmark = "r2r"
        if "og_head.net.0.weight" in weights:
            # Objects that are as wide as the views share their projection.
            projection = weights.get("img_embeddings.obj_linear.weight", weights["img_embeddings.img_linear.weight"])
            settings["policy.object_width"] = projection.size(1)
            benchmark = "soon" if projection.size(1) == _SOON_OBJECT_WIDTH else "reverie"
        if feature_width in _SCALEVLN_FEATURES:
            settings["vision.source"] = _SCALEVLN_FEATURES[feature_width]
            if benchmark == "reverie":
                settings |= _SCALEVLN_REVERIE
        return Release(f"duet_{benchmark}", settings, feature_width)

    def load(self, policy: nn.Module, weights: Weights, config: Config, path: Path) -> None:
        unused = re.compile(ONLY_IN_PRETRAINING).search
        load_renamed(policy, split_projections(weights), partial(renamed, DUET_NAMES), str(path), unused)


def vln_bert_weights(saved: Weights) -> dict[str, Tensor]:
    """Returns the network's weights from a fine-tuned or a pretraining file, under the same names for both."""
    weights = below("vln_bert.", saved) or saved
    return {name.removeprefix("vln_bert.").removeprefix("bert."): value for name, value in weights.items()}


def map_policy_sizes(weights: Weights, cross_layers: str, feedforward: str) -> dict[str, Any]:
    """Returns a `MapPolicyConfig`'s sizes, given what the file calls its cross layers and their feed-forward layer."""
    width = len(weights["img_embeddings.img_linear.weight"])
    return {
        "policy.width": width,
        "policy.heads": max(width // _HEAD_WIDTH, 1),
        "policy.feedforward_width": len(weights[f"{cross_layers}.0.{feedforward}.dense.weight"]),
        "policy.panorama_layers": _count_layers(weights, r"img_embeddings\.\w+_encoder\.layers"),
        "policy.cross_layers": _count_layers(weights, cross_layers),
    }


def dual_scale_sizes(weights: Weights, cross_layers: str, feedforward: str) -> dict[str, Any]:
    """Returns those sizes, and what a `DuetConfig` adds to them."""
    return map_policy_sizes(weights, cross_layers, feedforward) | {
        "policy.text_layers": _count_layers(weights, "lang_encoder.layer"),
        "policy.fusion": "dynamic" if "sap_fuse_linear.net.0.weight" in weights else "avg",
    }


def _count_layers(weights: Weights, pattern: str) -> int:
    matches = (re.match(pattern + r"\.\d+", name) for name in weights)
    return len({match[0] for match in matches if match})


def split_projections(weights: Weights) -> dict[str, Tensor]:
    """Returns the weights with each `in_proj` of PyTorch's own attention split into its query, key and value."""
    split = {name: value for name, value in weights.items() if ".in_proj_" not in name}
    for name in weights.keys() - split.keys():
        for part, chunk in zip(("query", "key", "value"), weights[name].chunk(3), strict=True):
            split[name.replace("in_proj_", f"{part}.")] = chunk
    return split


def load_bert_or_lxmert(network: nn.Module, model: str) -> None:
    """Loads BERT's embeddings and first layers. LXMERT's cross layers also go into both branches."""
    # BERT's own word predictor is left out: it was trained on a text layer's outputs, not on two branches' sum.
    load_language_model(network, model, _LXMERT, "encoder.x_layers.", with_cross_layers="cls.predictions.")


def load_language_model(
    network: nn.Module, model: str, rules: Rules, cross_layers: str, with_cross_layers: str | None = None
) -> None:
    """Loads a model's embeddings and first text layers, and the weights under `cross_layers` if it has any.

    The weights under `with_cross_layers` are taken only from a model that has cross layers.
    """
    path = weights_file(model)
    saved: Any = load_file(path) if path.suffix == ".safetensors" else read_pickled(path)
    weights = {}
    for name, value in saved.get("state_dict", saved).items():
        name = re.sub(r"^(module\.)?(bert\.|lxmert\.|roberta\.|text_transformer\.)?", "", name)
        weights[name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")] = value
    taken = ["embeddings.", "encoder.layer."]
    if below(cross_layers, weights):
        taken += [prefix for prefix in (cross_layers, with_cross_layers) if prefix and below(prefix, weights)]

    def their_names(ours: str) -> list[str]:
        return [name for name in renamed(rules, ours) if name.startswith(tuple(taken))]

    load_renamed(network, weights, their_names, f"policy.bert={model}", may_be_unused=lambda name: True)
