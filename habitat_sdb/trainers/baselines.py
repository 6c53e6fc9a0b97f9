"""Our trainers in habitat-baselines' registry."""

from pathlib import Path
from typing import Any, ClassVar, cast

from habitat_baselines.common.base_trainer import BaseTrainer
from habitat_baselines.common.baseline_registry import baseline_registry
from habitat_baselines.config.default_structured_configs import HabitatBaselinesILConfig
from hydra import compose, initialize
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.habitat import GROUPS
from habitat_sdb.configs.idle import asked_for, idle_in_training, refuse_idle
from habitat_sdb.configs.loading import (
    changed_keys,
    flatten,
    from_settings,
    import_plugins,
    is_under,
    own_hydra,
    to_settings,
)
from habitat_sdb.configs.paths import pin_paths
from habitat_sdb.configs.policies import trainer_names
from habitat_sdb.configs.schema import Config
from habitat_sdb.runs.changes import evaluation_keys, resume_keys
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.runs.locating import locate
from habitat_sdb.runs.origin import titled
from habitat_sdb.trainers.results import EvaluationJob
from habitat_sdb.trainers.training import train

# Habitat's keys that we translate, or that it fills in by itself.
_TRANSLATED = ("seed", "dataset.split", "simulator.seed", "simulator.agents_order")
# The keys of habitat_baselines that we or its own `execute_exp` read, and one that asks for nothing.
_HEEDED = (
    *("trainer_name", "evaluate", "checkpoint_folder", "eval_ckpt_path_dir", "eval.split", "test_episode_count"),
    *(
        "num_updates",
        "num_environments",
        "checkpoint_interval",
        "log_interval",
        "force_torch_single_threaded",
        "verbose",
    ),
)


class VlnTrainer(BaseTrainer):
    """Takes a tree with our settings at its root, beside `habitat` and `habitat_baselines`."""

    supported_tasks: ClassVar[list[str]] = ["GraphVLN-v0"]

    def __init__(self, config: DictConfig) -> None:
        self.config = config
        self._out = config.habitat_baselines.checkpoint_folder

    def train(self) -> None:
        config = locate(self._own_config())
        refuse_idle(idle_in_training(config), _overridden(config) | asked_for(config))
        train(config, RunFolder(self._out))

    def eval(self) -> None:
        """Scores one checkpoint in Habitat environments, where the stock method would poll a folder for ever."""
        baselines = self.config.habitat_baselines
        own = pin_paths(self._own_config())
        path = Path(baselines.eval_ckpt_path_dir).expanduser()
        # A checkpoint file counts as one of the run's, if there is a run.
        apart = path.is_file() and RunFolder(self._out).path.is_dir()
        changes = OmegaConf.create(
            {"device": own.device, "eval": vars(own.eval), "plugins": own.plugins, "habitat": own.habitat}
        )
        # The training command may be repeated with evaluate=True, whatever length the best checkpoint was saved at.
        for key, value in _overridden(own).items():
            if is_under(key, evaluation_keys(own)) or not is_under(key, resume_keys(own)):
                OmegaConf.update(changes, key, value)
        if own.data.roots:
            changes.data = vars(own.data)
        run = RunFolder.to_evaluate(self._out if apart else path)
        plain = cast(dict, OmegaConf.to_container(changes))
        job = EvaluationJob(run, baselines.eval.split, str(path) if apart else "best", "habitat", plain)
        for key, value in job.run()[1].scores.items():
            print(f"Average episode {key}: {value:.4f}")
        print(f"Wrote {titled(str(job.slot.path), job.origin.caveats)}")

    def _own_config(self) -> Config:
        tree = cast(dict[str, Any], OmegaConf.to_container(self.config, resolve=True))
        habitat = tree.pop("habitat")
        baselines = tree.pop("habitat_baselines")
        _refuse_unheeded(baselines)
        import_plugins(tree["plugins"])
        tree["seed"] = habitat["seed"]
        tree["benchmark"]["train_split"] = habitat["dataset"]["split"]
        tree["trainer"] = baselines["trainer_name"].removeprefix("vln_")
        loop, length = ("federated", "rounds") if tree["trainer"] == "federated" else ("train", "iterations")
        for theirs, section, ours in (
            ("num_updates", loop, length),
            ("num_environments", "train", "batch_size"),
            ("checkpoint_interval", loop, "checkpoint_every" if loop == "federated" else "validate_every"),
            ("log_interval", "train", "log_every"),
            ("test_episode_count", "eval", "episodes"),
        ):
            if baselines[theirs] > 0:
                tree[section][ours] = baselines[theirs]
        with own_hydra(), initialize(version_base=None):
            defaults = compose(overrides=[f"+{group}={name}" for group, name in GROUPS.items()])
        stock = cast(dict, OmegaConf.to_container(defaults.habitat, resolve=True))
        additions = OmegaConf.create()
        values = flatten(habitat)
        for key in changed_keys(stock, habitat, _TRANSLATED):
            OmegaConf.update(additions, key, values.get(key))
        return from_settings(tree, {"habitat": OmegaConf.to_container(additions)})


def _overridden(config: Config) -> dict[str, Any]:
    """Our settings on Hydra's command line. The tree alone does not tell them from the experiment's own values."""
    words = HydraConfig.get().overrides.task if HydraConfig.initialized() else []
    keys = {word.partition("=")[0].lstrip("+") for word in words}
    return {key: value for key, value in flatten(to_settings(config)).items() if key in keys}


def _refuse_unheeded(baselines: dict[str, Any]) -> None:
    """In Habitat, -1 switches a count off."""
    stock = cast(dict, OmegaConf.to_container(OmegaConf.structured(HabitatBaselinesILConfig)))
    given = flatten(baselines)
    for key in changed_keys(stock, baselines, _HEEDED):
        if given.get(key) not in (None, -1):
            raise UserError(
                f"habitat_baselines.{key} has no effect here. Leave it out; docs/habitat.md lists those that do."
            )


for _name in trainer_names():
    baseline_registry.register_trainer(VlnTrainer, name=f"vln_{_name}")
