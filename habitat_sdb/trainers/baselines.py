"""Our trainers in habitat-baselines' registry."""

from pathlib import Path
from typing import Any, ClassVar, cast

from habitat_baselines.common.base_trainer import BaseTrainer
from habitat_baselines.common.baseline_registry import baseline_registry
from hydra import compose, initialize
from omegaconf import DictConfig, OmegaConf

from habitat_sdb.configs.habitat import GROUPS
from habitat_sdb.configs.loading import changed_keys, flatten, from_settings, import_plugins, own_hydra
from habitat_sdb.configs.schema import Config
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.trainers.choice import TRAINERS
from habitat_sdb.trainers.results import evaluate_run

# Habitat's keys that we translate, or that it fills in by itself.
_TRANSLATED = ("seed", "dataset.split", "simulator.seed", "simulator.agents_order")


class VlnTrainer(BaseTrainer):
    """Takes a tree with our settings at its root, beside `habitat` and `habitat_baselines`."""

    supported_tasks: ClassVar[list[str]] = ["GraphVLN-v0"]

    def __init__(self, config: DictConfig) -> None:
        self.config = config
        self._run = RunFolder(config.habitat_baselines.checkpoint_folder)

    def train(self) -> None:
        config = self._own_config()
        TRAINERS[config.trainer](config, self._run).train()

    def eval(self) -> None:
        """Scores one checkpoint with habitat.Benchmark, where the stock method would poll a folder for ever."""
        baselines, own = self.config.habitat_baselines, self._own_config()
        path = Path(baselines.eval_ckpt_path_dir)
        run, checkpoint = (self._run, str(path)) if path.is_file() else (RunFolder(path), "best")
        changes = {
            "device": own.device,
            "eval": vars(own.eval),
            "plugins": own.plugins,
            "habitat": own.habitat,
        }
        if own.data.roots:
            changes["data"] = vars(own.data)
        *_, result = evaluate_run(run, baselines.eval.split, checkpoint, "habitat", changes)
        for key, value in result.scores.items():
            print(f"Average episode {key}: {value:.4f}")

    def _own_config(self) -> Config:
        tree = cast(dict[str, Any], OmegaConf.to_container(self.config, resolve=True))
        habitat, baselines = tree.pop("habitat"), tree.pop("habitat_baselines")
        import_plugins(tree["plugins"])
        tree["seed"], tree["benchmark"]["train_split"] = habitat["seed"], habitat["dataset"]["split"]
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
        additions, values = OmegaConf.create(), flatten(habitat)
        for key in changed_keys(stock, habitat, _TRANSLATED):
            OmegaConf.update(additions, key, values.get(key))
        return from_settings(tree, {"habitat": OmegaConf.to_container(additions)})


for _name in TRAINERS:
    baseline_registry.register_trainer(VlnTrainer, name=f"vln_{_name}")
