"""Our trainers in habitat-baselines' registry."""

import re
from pathlib import Path
from typing import Any, ClassVar, cast

from habitat_baselines.common.base_trainer import BaseTrainer
from habitat_baselines.common.baseline_registry import baseline_registry
from habitat_baselines.config.default_structured_configs import HabitatBaselinesILConfig
from habitat_baselines.utils.common import generate_video
from hydra import compose, initialize
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from habitat_sdb.common import distributed
from habitat_sdb.common.errors import UserError, counted
from habitat_sdb.common.outputs import check_writable, tag_of
from habitat_sdb.configs.habitat import GROUPS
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
from habitat_sdb.configs.unused import non_default_settings, refuse_unused, unused_in_training
from habitat_sdb.envs.habitat.videos import replay_frames
from habitat_sdb.runs.changes import evaluation_keys, resume_keys
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.runs.locating import locate
from habitat_sdb.runs.origin import titled
from habitat_sdb.trainers.evaluation import Evaluation
from habitat_sdb.trainers.results import EvaluationJob
from habitat_sdb.trainers.training import train

# Habitat's keys that we translate, or that it fills in by itself.
_TRANSLATED = ("seed", "dataset.split", "simulator.seed", "simulator.agents_order")
# The keys of habitat_baselines that we or its own `execute_exp` read, and one that asks for nothing.
_HEEDED = (
    *("trainer_name", "evaluate", "checkpoint_folder", "eval_ckpt_path_dir", "eval.split", "test_episode_count"),
    *("num_updates", "num_environments", "checkpoint_interval", "log_interval"),
    *("force_torch_single_threaded", "verbose"),
)
# These are read only when an evaluation is asked for videos.
_VIDEO_KEYS = ("eval.video_option", "video_dir", "video_fps", "eval_keys_to_include_in_name")
# A frame is a whole hop, so Habitat's default of 10 a second would be too fast to follow.
_VIDEO_FPS = 2


class VlnTrainer(BaseTrainer):
    """Takes a tree with our settings at its root, beside `habitat` and `habitat_baselines`."""

    supported_tasks: ClassVar[list[str]] = ["GraphVLN-v0"]

    def __init__(self, config: DictConfig) -> None:
        self.config = config
        self._out = config.habitat_baselines.checkpoint_folder

    def train(self) -> None:
        config = locate(self._own_config())
        refuse_unused(unused_in_training(config), _overridden(config) | non_default_settings(config))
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
        _, evaluation = job.run()
        for key, value in evaluation.scores.items():
            print(f"Average episode {key}: {value:.4f}")
        print(f"Wrote {titled(str(job.output.path), job.origin.caveats)}")
        if baselines.eval.video_option and distributed.is_main():
            self._write_videos(job, evaluation, run)

    def _write_videos(self, job: EvaluationJob, evaluation: Evaluation, run: RunFolder) -> None:
        """Films every evaluated episode, under the names that habitat-baselines gives its videos."""
        baselines = self.config.habitat_baselines
        folder = Path(baselines.video_dir).expanduser() if baselines.video_dir else run.videos
        check_writable("habitat_baselines.video_dir", [folder])
        # The tag keeps the videos of other weights or settings in the same folder from being replaced.
        checkpoint = f"{job.origin.step}.{tag_of(job.provenance.source, job.origin.request)}"
        episodes = evaluation.episodes
        replays = replay_frames(job.config, evaluation.data, episodes, evaluation.predictions.trajectories)
        for episode, frames in zip(episodes, replays, strict=True):
            scores = evaluation.episode_scores.get(episode.instr_id, {})
            generate_video(
                video_option=["disk"],
                video_dir=str(folder),
                images=frames,
                episode_id=re.sub(r"[^\w-]", "_", episode.instr_id),
                checkpoint_idx=checkpoint,
                metrics={key.replace("/", "."): value for key, value in scores.items()},
                tb_writer=None,
                fps=baselines.video_fps if baselines.video_fps > 0 else _VIDEO_FPS,
                verbose=False,
                keys_to_include_in_name=list(baselines.eval_keys_to_include_in_name),
            )
        print(f"Wrote {counted(len(episodes), 'video')} in {folder}")

    def _own_config(self) -> Config:
        """Returns our config, with Habitat's keys translated and its other changes kept under `habitat`."""
        tree = cast(dict[str, Any], OmegaConf.to_container(self.config, resolve=True))
        habitat = tree.pop("habitat")
        baselines = tree.pop("habitat_baselines")
        _refuse_unheeded(baselines)
        import_plugins(tree["plugins"])
        tree["seed"] = habitat["seed"]
        tree["benchmark"]["train_split"] = habitat["dataset"]["split"]
        tree["trainer"] = baselines["trainer_name"].removeprefix("vln_")
        federated = tree["trainer"] == "federated"
        loop = "federated" if federated else "train"
        for theirs, section, ours in (
            ("num_updates", loop, "rounds" if federated else "iterations"),
            ("num_environments", "train", "batch_size"),
            ("checkpoint_interval", loop, "checkpoint_every" if federated else "validate_every"),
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
    """Returns our settings on Hydra's command line, which the tree alone cannot tell from the experiment's."""
    words = HydraConfig.get().overrides.task if HydraConfig.initialized() else []
    keys = {word.partition("=")[0].lstrip("+") for word in words}
    return {key: value for key, value in flatten(to_settings(config)).items() if key in keys}


def _refuse_unheeded(baselines: dict[str, Any]) -> None:
    """Refuses the keys that would have no effect. Those that are -1 or empty ask for nothing, and pass."""
    video_option = baselines["eval"]["video_option"]
    if set(video_option) - {"disk"}:
        raise UserError(f"habitat_baselines.eval.video_option must be [disk] or [], not {video_option}.")
    if video_option and not baselines["evaluate"]:
        raise UserError("habitat_baselines.eval.video_option has no effect without habitat_baselines.evaluate=True.")
    stock = cast(dict, OmegaConf.to_container(OmegaConf.structured(HabitatBaselinesILConfig)))
    given = flatten(baselines)
    for key in changed_keys(stock, baselines, (*_HEEDED, *_VIDEO_KEYS) if video_option else _HEEDED):
        if given.get(key) not in (None, -1, ""):
            raise UserError(
                f"habitat_baselines.{key} has no effect here. Leave it out; docs/habitat.md lists those that do."
            )


for _name in trainer_names():
    baseline_registry.register_trainer(VlnTrainer, name=f"vln_{_name}")
