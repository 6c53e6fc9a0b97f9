"""Loading VLN-GOAT's checkpoints with their dictionaries, and the language models that GOAT starts from."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.files import read_text
from habitat_sdb.configs.schema import Config
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.policies.checkpoint_adapter import CheckpointAdapter, Release, Weights, load_renamed, renamed
from habitat_sdb.policies.duet.checkpoint_adapter import (
    DUET_NAMES,
    ONLY_IN_PRETRAINING,
    dual_scale_sizes,
    load_language_model,
    split_projections,
    vln_bert_weights,
)
from habitat_sdb.policies.goat.config import GoatConfig
from habitat_sdb.policies.goat.dictionaries import read_published

if TYPE_CHECKING:
    from habitat_sdb.policies.goat.policy import Goat

_CROSS_LAYERS = "local_encoder.encoder.crossattention"
_OBJECT_PROJECTION = "img_embeddings.obj_reverie_linear.weight"
_IMAGE_DICTIONARY = "image_z_dict_clip_50.tsv"
# Fine-tuning changes these two dictionaries, and saves them in its run's folder with each best checkpoint.
_SAVED_DICTIONARIES = {
    "text_dictionary": Path("logs/backdoor/backdoor_update_features.tsv"),
    "front_dictionary": Path("logs/frontdoor/frontdoor_update_features.tsv"),
}

# From our weights' stored names to the reference's.
_GOAT_NAMES = (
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
    *DUET_NAMES,
    (r"(_attn|\.crossattention|_self_encoder)\.attention\.", r"\1."),
)
# METER's text layers are RoBERTa's, and its image-side cross layers go into both of GOAT's branches.
_METER = (
    (r"^host\.", ""),
    *_GOAT_NAMES,
    (r"^lang_encoder\.layer", "encoder.layer"),
    (r"^(local|global)_encoder\.encoder\.crossattention", "cross_modal_image_layers"),
)

# Our weights that a file may lack.
_OUR_ADJUSTMENTS = r"door|room|after_|gate|adjusted"
_OUR_MEMORY = r"^(poolers|memory)\."
_OUR_CFP_HEADS = r"^pooling\."
# The reference's weights that show a file to have causal adjustments.
_THEIR_ADJUSTMENTS = r"^front_|^lang_encoder\.z_|^img_embeddings\.do_img_"
# The reference's weights that no forward pass reads. The released files have the last three, which later code dropped.
_NEVER_USED = (
    r"^(front_txt_encoder|tim_|temperature)"
    r"|\.(z_txt_linear|concat_linear|do_img_attn|tim_self_encoder|lang_self_attn)\."
    r"|\.(txt_self_attn|img_self_attn|img_obj_attn)\."
)
_UNUSED_WITH_OBJECTS = r"\.z_front_"
_UNUSED_WITHOUT_OBJECTS = r"^img_embeddings\.(nav_type_embedding|layer_norm)|^og_head"


class GoatAdapter(CheckpointAdapter):
    """Opens VLN-GOAT's checkpoints. A fine-tuned one runs with its adjustments and its own dictionaries."""

    family = "GOAT"
    companion_keys = (*CheckpointAdapter.companion_keys, "image_dictionary", *_SAVED_DICTIONARIES)

    def own_weights(self, saved: Weights) -> Weights | None:
        weights = vln_bert_weights(saved)
        return weights if any(name.startswith(_CROSS_LAYERS) for name in weights) else None

    def describe(self, weights: Weights, path: Path) -> Release:
        settings = dual_scale_sizes(weights, _CROSS_LAYERS, "intermediate")
        benchmark = "r2r"
        if _OBJECT_PROJECTION in weights:
            benchmark = "reverie"
            settings["policy.object_width"] = weights[_OBJECT_PROJECTION].size(1)
            settings["policy.object_names"] = len(weights.get("img_embeddings.obj_name_linear.weight", ()))
        adjusts = _is_fine_tuned(weights) and any(re.search(_THEIR_ADJUSTMENTS, name) for name in weights)
        settings["policy.adjust"] = adjusts
        if adjusts:
            settings |= _dictionary_settings(path)
        return Release(f"goat_{benchmark}", settings, weights["img_embeddings.img_linear.weight"].size(1))

    def validate(self, config: Config, path: Path) -> None:
        if not getattr(config.policy, "adjust", False):
            return
        files = {"image_dictionary": Path(_IMAGE_DICTIONARY), **_SAVED_DICTIONARIES}
        missing = [key for key in files if not getattr(config.policy, key)]
        if missing:
            raise UserError(
                f"{path} needs the dictionaries that it was trained with. Keep its run's logs/ beside its ckpts/, "
                f"or give {' and '.join(f'policy.{key}=PATH/{files[key].name}' for key in missing)}."
            )

    def load(self, policy: "Goat", weights: Weights, config: Config, path: Path) -> None:
        optional = [_OUR_CFP_HEADS if _is_fine_tuned(weights) else _OUR_MEMORY]
        if not policy.config.adjust:
            optional.append(_OUR_ADJUSTMENTS)
        unused = [_NEVER_USED, ONLY_IN_PRETRAINING]
        unused.append(_UNUSED_WITH_OBJECTS if _OBJECT_PROJECTION in weights else _UNUSED_WITHOUT_OBJECTS)
        split = split_projections(weights)
        split = {name.replace("img_self_encoder", "pano_encoder"): value for name, value in split.items()}

        def their_names(ours: str) -> list[str]:
            names = renamed(_GOAT_NAMES, ours)
            left_out = re.search("|".join(optional), ours) and names[0] not in split
            return [] if left_out or "dictionary" in ours else names

        load_renamed(policy, split, their_names, str(path), re.compile("|".join(unused)).search)
        read_published(policy, DataFolder(config.data), config.seed)


def _is_fine_tuned(weights: Weights) -> bool:
    """Returns whether the file has the memory token's layer. CFP's heads tell nothing, as both kinds may hold them."""
    return "local_his_map.weight" in weights


def _dictionary_settings(checkpoint: Path) -> dict[str, Any]:
    """Returns the settings that name a checkpoint's dictionaries, which lie in its run's logs/ or beside it."""
    settings: dict[str, Any] = {"policy.image_dictionary": _IMAGE_DICTIONARY}
    # A download cache links to files of other names, so the path is tried as it was given before it is resolved.
    folders = [checkpoint.absolute().parent, checkpoint.resolve().parent]
    for key, saved in _SAVED_DICTIONARIES.items():
        paths = [path for folder in folders for path in (folder / saved.name, folder / ".." / saved, folder / saved)]
        found = next(filter(Path.is_file, paths), None)
        if found:
            settings[f"policy.{key}"] = str(found.resolve())
    if "policy.front_dictionary" in settings:
        # With room for every saved entry, none is lost to clustering.
        entries = len(read_text(Path(settings["policy.front_dictionary"])).strip().splitlines())
        settings["policy.clusters"] = max(entries, GoatConfig.clusters)
    return settings


def load_roberta_or_meter(network: nn.Module, model: str) -> None:
    """Loads RoBERTa's embeddings and first layers. METER's cross layers also go into both branches."""
    load_language_model(network, model, _METER, "cross_modal_image_layers.")
