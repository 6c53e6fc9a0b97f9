"""Loading NavGPT-2's released policy and its released Q-Former."""

import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

from torch import nn

from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.schema import Config
from habitat_sdb.policies.checkpoint_adapter import (
    CheckpointAdapter,
    Release,
    Weights,
    below,
    load_renamed,
    read_pickled,
    renamed,
)
from habitat_sdb.policies.duet.checkpoint_adapter import DUET_NAMES, map_policy_sizes, split_projections
from habitat_sdb.policies.navgpt.config import NavGptConfig
from habitat_sdb.vision.encoders import ColourEncoder

if TYPE_CHECKING:
    from habitat_sdb.policies.navgpt.policy import NavGpt

_PROJECTION = "img_embeddings.vp_proj.0.weight"
_XXL_WIDTH = 4096
_PUBLISHED_TOKENS = "MP3D_eva_clip_g_can.lmdb"
# A policy that was trained without --freeze_qformer holds its own Q-Former under this prefix.
_TUNED_QFORMER = "llm.Blip2InstructNav."

# From our weights' stored names to the reference's.
_POLICY_NAMES = (
    (r"^candidates\.per_token", "img_embeddings.vp_proj"),
    (r"^candidates\.merge", "img_embeddings.token_merge"),
    (r"^candidates\.modalities", "img_embeddings.token_type_embeddings"),
    (r"^candidates", "panorama"),
    *DUET_NAMES,
    (r"^global_encoder\.encoder", "policy.global_encoder"),
    (r"^global_encoder", "policy"),
    (r"^global_sap", "policy.global_sap"),
)
_LAVIS_NAMES = (
    (r"^queries", "query_tokens"),
    (r"^picture_norm", "ln_vision"),
    (r"^projection", "t5_proj"),
    (r"^qformer", "Qformer.bert"),
    (r"attention\.attention\.", "attention.self."),
    (r"embeddings\.layernorm", "embeddings.LayerNorm"),
)
# The reference's evaluation script runs with --fusion global, which leaves out any local branch that a file has.
_UNUSED_BY_POLICY = re.compile(
    r"^llm\.(vp_pos_embeddings|Blip2InstructNav)\.|\.nav_type_embedding|\.lang_"
    r"|^policy\.(local_encoder|local_sap_head|sap_fuse_linear)\."
)
_UNUSED_BY_QFORMER = re.compile(r"^(t5_model|visual_encoder)\.|position_ids$")


class NavGptAdapter(CheckpointAdapter):
    """Opens the checkpoints of NavGPT-2's second stage, with FlanT5-XL or XXL."""

    family = "NavGPT-2"
    companion_keys = (*CheckpointAdapter.companion_keys, "qformer", "prompt", "blip")

    def own_weights(self, saved: Weights) -> Weights | None:
        weights = below("NavGPT.", saved) or saved
        return weights if _PROJECTION in weights else None

    def describe(self, weights: Weights, path: Path) -> Release:
        settings = map_policy_sizes(weights, "policy.global_encoder.x_layers", "visn_inter") | {
            "policy.wrap_headings": False,
            "policy.candidate": "Candidate {number}, facing {heading} degrees, {direction}",
            "vision.source": _PUBLISHED_TOKENS,
        }
        if weights[_PROJECTION].size(1) == _XXL_WIDTH:
            settings["policy.blip"] = "Salesforce/instructblip-flan-t5-xxl"
        return Release("navgpt2_r2r", settings, ColourEncoder.width)

    def validate(self, config: Config, path: Path) -> None:
        settings = cast(NavGptConfig, config.policy)
        if settings.prompt == NavGptConfig.prompt or not settings.qformer:
            raise UserError(
                f"{path} needs its Q-Former and its prompt: add policy.qformer=NavGPT-InstructBLIP-FlanT5XL.pth "
                "and policy.prompt=NavGPT-2/map_nav_src/r2r/prompt_template.py."
            )

    def load(self, policy: "NavGpt", weights: Weights, config: Config, path: Path) -> None:
        def their_names(ours: str) -> list[str]:
            return [] if ours.startswith("language.") else renamed(_POLICY_NAMES, ours)

        load_renamed(policy, split_projections(weights), their_names, str(path), _UNUSED_BY_POLICY.search)
        policy.load_pretrained()
        tuned = below(_TUNED_QFORMER, weights)
        if tuned:
            _load_bridge(policy.language.bridge, tuned, path)


def load_qformer(bridge: nn.Module, path: Path) -> None:
    """Loads the Q-Former from a checkpoint of NavGPT-2's first stage, which LAVIS wrote."""
    saved = read_pickled(path)
    _load_bridge(bridge, saved.get("model", saved), path)


def _load_bridge(bridge: nn.Module, weights: Weights, path: Path) -> None:
    load_renamed(bridge, weights, partial(renamed, _LAVIS_NAMES), str(path), _UNUSED_BY_QFORMER.search)
