"""Checkpoints that the reference DUET, EnvDrop, GOAT and NavGPT-2 code saved, as checkpoints of ours."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.loading import load_config, to_settings
from habitat_sdb.configs.schema import Config
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.policies.duet.foreign_weights import load_reference_duet, load_reference_goat, load_reference_navgpt
from habitat_sdb.policies.envdrop.policy import EnvDrop
from habitat_sdb.policies.envdrop.vocabulary import word_tokenizer
from habitat_sdb.policies.foreign import read_pickled
from habitat_sdb.policies.goat.dictionaries import read_published
from habitat_sdb.policies.goat.policy import Goat
from habitat_sdb.policies.model import Model, build_model
from habitat_sdb.policies.navgpt.config import NavGptConfig
from habitat_sdb.policies.navgpt.policy import NavGpt
from habitat_sdb.runs.checkpoint import Checkpoint
from habitat_sdb.runs.progress import Progress
from habitat_sdb.runs.tensor_files import tensors_digest
from habitat_sdb.vision.encoders import ColourEncoder
from habitat_sdb.vision.sources.factory import PUBLISHED_FEATURES, PUBLISHED_OBJECTS

COMPANION_FILES = ("image_dictionary", "text_dictionary", "front_dictionary", "qformer")
_HEAD_WIDTH = 64
_CLIP_WIDTH = 512
_XXL_WIDTH = 4096


@dataclass(frozen=True)
class ReleasedCheckpoint(Checkpoint):
    """Its settings are read off its weights' shapes, and its pictures are the published feature files."""

    weights: Mapping[str, Tensor]

    @property
    def weights_digest(self) -> str:
        return tensors_digest(self.weights)

    def model(self, config: Config, device: torch.device) -> Model:
        tokenizer = _envdrop_tokenizer(config) if config.policy.name == "envdrop" else None
        if isinstance(config.policy, NavGptConfig) and (
            config.policy.prompt == NavGptConfig.prompt or not config.policy.qformer
        ):
            raise UserError(
                f"{self.path} needs its Q-Former and its prompt: add policy.qformer=NavGPT-InstructBLIP-FlanT5XL.pth "
                "and policy.prompt=NavGPT-2/map_nav_src/r2r/prompt_template.py."
            )
        model = build_model(config, self.feature_width, tokenizer)
        if isinstance(policy := model.policy, EnvDrop):
            policy.load_reference(self.weights, str(self.path))
        elif isinstance(policy, Goat):
            load_reference_goat(policy, self.weights, str(self.path))
            read_published(policy, DataFolder(config.data), np.random.default_rng(config.seed))
        elif isinstance(policy, NavGpt):
            load_reference_navgpt(policy, self.weights, str(self.path))
            policy.load_pretrained()
        else:
            load_reference_duet(policy, self.weights, str(self.path))
        model.policy.to(device).eval()
        return model


def open_checkpoint(path: Path) -> Checkpoint:
    """Ours, or a released one. PyTorch's files are zip archives or, from before 1.6, bare pickles."""
    with path.open("rb") as file:
        start = file.read(9)
    if start[8:] == b"{" or path.suffix == ".safetensors":
        return Checkpoint.open(path)
    if not start.startswith((b"PK", b"\x80")):
        raise UserError(
            f"{path} is not a checkpoint. Give a run's folder, a .safetensors file or a released checkpoint."
        )
    weights, step = _state_dicts(read_pickled(path))
    try:
        experiment, overrides, width = next((describe for key, describe in _FAMILIES.items() if key in weights), _duet)(
            weights
        )
    except KeyError as error:
        raise UserError(
            f"{path} is no DUET, EnvDrop, GOAT or NavGPT-2 checkpoint: it lacks {error.args[0]}."
        ) from error
    config = load_config(experiment, overrides)
    config = config.with_changes(
        {
            "vision.source": PUBLISHED_FEATURES.get(config.vision.encoder, "skybox"),
            "vision.objects": PUBLISHED_OBJECTS.get(config.benchmark.name),
        }
    )
    return ReleasedCheckpoint(path, to_settings(config), "", width, Progress("released", step), weights)


def _state_dicts(saved: Mapping[str, Any]) -> tuple[dict[str, Tensor], int]:
    """A fine-tuned file has a part for each network. A pretraining file is one flat dict."""
    parts = {name: part for name, part in saved.items() if isinstance(part, Mapping) and "state_dict" in part}
    flat = {
        f"{name}.{key}": value for name, part in parts.items() for key, value in part["state_dict"].items()
    } or saved
    weights = {key.replace("module.", ""): value for key, value in flat.items() if isinstance(value, Tensor)}
    if "vln_bert" in parts:
        weights = {key.replace("vln_bert.", ""): value for key, value in weights.items() if key.startswith("vln_bert.")}
    if "NavGPT" in parts:
        weights = {key.removeprefix("NavGPT."): value for key, value in weights.items() if key.startswith("NavGPT.")}
    step = max((int(part.get("epoch", 1)) - 1 for part in parts.values()), default=0)
    return {key.removeprefix("bert."): value for key, value in weights.items()}, step


def _sizes(weights: Mapping[str, Tensor], cross_layers: str, feedforward: str) -> dict[str, Any]:
    def layers(pattern: str) -> int:
        return len({match[0] for key in weights if (match := re.match(pattern + r"\.\d+", key))})

    width = len(weights["img_embeddings.img_linear.weight"])
    sizes = {
        "width": width,
        "heads": max(width // _HEAD_WIDTH, 1),
        "feedforward_width": len(weights[f"{cross_layers}.0.{feedforward}.dense.weight"]),
        "panorama_layers": layers(r"img_embeddings\.\w+_encoder\.layers"),
        "cross_layers": layers(cross_layers),
    }
    fusion = "dynamic" if "sap_fuse_linear.net.0.weight" in weights else "avg"
    return sizes | ({"text_layers": layers("lang_encoder.layer"), "fusion": fusion} if "local" in cross_layers else {})


def _goat(weights: Mapping[str, Tensor]) -> tuple[str, list[str], int]:
    sizes = _sizes(weights, "local_encoder.encoder.crossattention", "intermediate")
    dataset = "r2r"
    if (own := weights.get("img_embeddings.obj_reverie_linear.weight")) is not None:
        dataset = "reverie"
        sizes["object_width"] = own.size(1)
        sizes["object_names"] = len(weights.get("img_embeddings.obj_name_linear.weight", ()))
    if "tim_txt_attn" in weights or "img_embeddings.do_img_before_linear.weight" not in weights:
        sizes["adjust"] = False
    else:
        files = "image_z_dict_clip_50.tsv", f"{dataset}_z_instr_dict.tsv", f"{dataset}_cfp_features.tsv"
        sizes |= dict(zip(COMPANION_FILES, files, strict=False))
    overrides = [f"policy.{name}={value}" for name, value in sizes.items()]
    return f"goat_{dataset}", overrides, weights["img_embeddings.img_linear.weight"].size(1)


def _navgpt(weights: Mapping[str, Tensor]) -> tuple[str, list[str], int]:
    sizes = _sizes(weights, "policy.global_encoder.x_layers", "visn_inter")
    sizes |= {"wrap_headings": False, "candidate": "'Candidate {number}, facing {heading} degrees, {direction}'"}
    if weights["img_embeddings.vp_proj.0.weight"].size(1) == _XXL_WIDTH:
        sizes["blip"] = "Salesforce/instructblip-flan-t5-xxl"
    return "navgpt2_r2r", [f"policy.{name}={value}" for name, value in sizes.items()], ColourEncoder.width


def _duet(weights: Mapping[str, Tensor]) -> tuple[str, list[str], int]:
    sizes = _sizes(weights, "local_encoder.encoder.x_layers", "visn_inter")
    feature_width = weights["img_embeddings.img_linear.weight"].size(1)
    experiment = "duet_r2r"
    if (own := weights.get("img_embeddings.obj_linear.weight")) is not None:
        experiment = "duet_soon"
        sizes["object_width"] = own.size(1)
    elif "og_head.net.0.weight" in weights:
        experiment = "duet_reverie"
        sizes["object_width"] = feature_width
    return experiment, [f"policy.{name}={value}" for name, value in sizes.items()], feature_width


def _envdrop(weights: Mapping[str, Tensor]) -> tuple[str, list[str], int]:
    action_width, angle_width = weights["decoder.embedding.0.weight"].shape
    evidence_width, width = weights["decoder.feat_att_layer.linear_in.weight"].shape
    sizes = {"width": width, "action_width": action_width, "angle_width": angle_width}
    sizes["word_width"] = weights["encoder.embedding.weight"].size(1)
    feature_width = evidence_width - angle_width
    vision = "clip_b32" if feature_width == _CLIP_WIDTH else "resnet152"
    return (
        "envdrop_r2r",
        [f"vision={vision}", *(f"policy.{name}={value}" for name, value in sizes.items())],
        feature_width,
    )


# Each by a weight that only it has.
_FAMILIES = {
    "decoder.lstm.weight_ih": _envdrop,
    "local_encoder.encoder.crossattention.0.intermediate.dense.weight": _goat,
    "img_embeddings.vp_proj.0.weight": _navgpt,
}


def _envdrop_tokenizer(config: Config) -> str:
    """The list cannot be made again from R2R: words of equal count stand in an arbitrary order."""
    listed = DataFolder(config.data).beside_annotations(
        "r2r", "train_vocab.txt", "Run `habitat-sdb data fetch envdrop`."
    )
    return word_tokenizer([line.strip() for line in listed.read_text("utf-8-sig").splitlines()]).to_str()
