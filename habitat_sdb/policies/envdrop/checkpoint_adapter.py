"""Loading the checkpoints that R2R-EnvDrop's and FedVLN's code save."""

from pathlib import Path

from torch import nn

from habitat_sdb.configs.schema import Config
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.policies.checkpoint_adapter import CheckpointAdapter, Release, Weights, load_renamed
from habitat_sdb.policies.envdrop.vocabulary import word_tokenizer

_CLIP_WIDTH = 512
_REFERENCE_NAMES = {
    "text.words": "encoder.embedding",
    "text.lstm": "encoder.lstm",
    "projection": "encoder.encoder2decoder",
    "action_embedding": "decoder.embedding.0",
    "visual_attention.query": "decoder.feat_att_layer.linear_in",
    "recurrence": "decoder.lstm",
    "instruction_attention.query": "decoder.attention_layer.linear_in",
    "instruction_attention.output": "decoder.attention_layer.linear_out",
    "candidate_scoring.query": "decoder.candidate_att_layer.linear_in",
    "critic.0": "critic.state2value.0",
    "critic.3": "critic.state2value.3",
}
_NEVER_USED = {"decoder.feat_att_layer.linear_out.weight", "decoder.candidate_att_layer.linear_out.weight"}


class EnvDropAdapter(CheckpointAdapter):
    """Opens a file with the reference's encoder, decoder and critic."""

    family = "EnvDrop"

    def own_weights(self, saved: Weights) -> Weights | None:
        return saved if "decoder.lstm.weight_ih" in saved else None

    def describe(self, weights: Weights, path: Path) -> Release:
        action_width, angle_width = weights["decoder.embedding.0.weight"].shape
        evidence_width, width = weights["decoder.feat_att_layer.linear_in.weight"].shape
        settings = {
            "policy.width": width,
            "policy.action_width": action_width,
            "policy.angle_width": angle_width,
            "policy.word_width": weights["encoder.embedding.weight"].size(1),
        }
        feature_width = evidence_width - angle_width
        vision = "clip_b32" if feature_width == _CLIP_WIDTH else "resnet152"
        return Release("envdrop_r2r", settings, feature_width, [f"vision={vision}"])

    def tokenizer(self, config: Config) -> str:
        """Reads the published word list. R2R cannot give it again, as words of equal count are in no fixed order."""
        remedy = "Run `habitat-sdb data fetch envdrop`."
        path = DataFolder(config.data).beside_annotations("r2r", "train_vocab.txt", remedy)
        return word_tokenizer([line.strip() for line in path.read_text("utf-8-sig").splitlines()]).to_str()

    def load(self, policy: nn.Module, weights: Weights, config: Config, path: Path) -> None:
        load_renamed(policy, weights, _their_names, str(path), _NEVER_USED.__contains__)


def _their_names(ours: str) -> list[str]:
    module, _, kind = ours.rpartition(".")
    return [f"{_REFERENCE_NAMES[module]}.{kind}"]
