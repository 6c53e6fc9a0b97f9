"""A run's first weights: fresh, or taken from a pretrained checkpoint."""

from pathlib import Path

import torch

from habitat_sdb.common.errors import UserError, name_a_few
from habitat_sdb.common.tensors import resolve_device
from habitat_sdb.configs.loading import from_settings
from habitat_sdb.configs.schema import Config, SdbConfig
from habitat_sdb.policies.model import Model, build_model
from habitat_sdb.policies.wrapper import BACKBONE_KEY, Wrapper
from habitat_sdb.runs.changes import other_pictures
from habitat_sdb.runs.checkpoint import Checkpoint
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.runs.released import ReleasedCheckpoint

_ENCODING_KEYS = {"vision.encoder", "vision.projected", "vision.checksum"}
_SDB_SHAPE = ("form", "hypotheses", "rank", "feedforward_ratio", "expansion", "selection")


def open_trained(setting: str, source: str, config: Config, device: torch.device) -> Model:
    """Returns the model in the run or checkpoint that `setting` names. It must have seen the same kind of features."""
    checkpoint = RunFolder.to_evaluate(source).checkpoint()
    if Path(source).is_dir() and checkpoint.unfinished:
        raise UserError(f"{source} is {checkpoint.unfinished}. Finish it, or give {setting}={checkpoint.path}.")
    theirs = from_settings(checkpoint.settings).with_changes({"data": config.data})
    if isinstance(checkpoint, ReleasedCheckpoint) and type(theirs.policy) is type(config.policy):
        # The files that go with released weights are named by the user's own settings.
        for key in checkpoint.adapter.companion_keys:
            if getattr(config.policy, key):
                theirs = theirs.with_changes({f"policy.{key}": getattr(config.policy, key)})
    # Houses, and how their pictures are made, may differ: that is what fine-tuning is for.
    changed = set(other_pictures(theirs.vision, config.vision)) & _ENCODING_KEYS
    mixed_in = {Path(training_set.source).name for training_set in config.benchmark.mix.values() if training_set.source}
    if theirs.vision.stored and Path(theirs.vision.source).name in mixed_in:
        # This run trains on that very file too, beside its own.
        changed.discard("vision.checksum")
    if changed:
        raise UserError(f"{setting}={source} was trained with another {name_a_few(sorted(changed))}. Match it.")
    return checkpoint.model(theirs, device)


def _inherit(policy: torch.nn.Module, pretrained: torch.nn.Module) -> None:
    """Copies the pretrained weights. A new wrapper, such as SDB, stays fresh, and pretraining's heads are dropped."""
    same_kind = isinstance(policy, type(pretrained)) or isinstance(pretrained, type(policy))
    if isinstance(pretrained, Wrapper) and not pretrained.outlives_its_run and not same_kind:
        _inherit(policy, pretrained.backbone)
    elif not isinstance(policy, Wrapper):
        policy.load_state_dict(pretrained.state_dict())
    elif same_kind and isinstance(pretrained, Wrapper):
        _inherit(policy.backbone, pretrained.backbone)
        prefix = f"{BACKBONE_KEY}."
        own = {name: tensor for name, tensor in pretrained.state_dict().items() if not name.startswith(prefix)}
        policy.load_state_dict(own | policy.backbone.state_dict(prefix=prefix))
    else:
        _inherit(policy.backbone, pretrained)


def _refuse_other_sdb(theirs: SdbConfig, config: Config) -> None:
    """Names the settings that give a pretrained SDB module other tensors than this run's."""
    other = [
        f"sdb.{key}={getattr(theirs, key)}" for key in _SDB_SHAPE if getattr(theirs, key) != getattr(config.sdb, key)
    ]
    if theirs.hypotheses and other:
        raise UserError(
            f"train.init={config.train.init} was trained with {' '.join(other)}, and its SDB module is part of it. "
            "Give the same, or start from a run without SDB."
        )


def starting_model(config: Config, feature_width: int, resumed: Checkpoint | None) -> Model:
    """Returns the model that training starts from: a resumed one, that of `train.init`, or a fresh one."""
    device = resolve_device(config.device)
    source = config.train.init
    if resumed:
        return resumed.model(config, device)._replace(personal=None)
    pretrained = open_trained("train.init", source, config, device) if source else None
    torch.manual_seed(config.seed)
    model = build_model(config, feature_width, pretrained.tokenizer.definition if pretrained else None)
    if pretrained:
        try:
            _inherit(model.policy, pretrained.policy)
        except RuntimeError as error:
            _refuse_other_sdb(pretrained.config.sdb, config)
            reason = " ".join(str(error).split())[:200]
            raise UserError(f"train.init={source} holds another policy or size: {reason}") from error
    else:
        model.policy.load_pretrained()
    model.policy.before_training(config)
    model.policy.to(device)
    return model
