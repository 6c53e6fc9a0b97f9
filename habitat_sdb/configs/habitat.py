"""Our settings as a config file for stock habitat-lab. Nothing here imports Habitat."""

from typing import Any, cast

import yaml
from omegaconf import OmegaConf

from habitat_sdb.configs.loading import to_settings
from habitat_sdb.configs.schema import Config

# The task comes first. After Habitat's base config, its sensors and measures could have no setting but `type`.
GROUPS = {
    "habitat/task": "graph_vln",
    "habitat": "habitat_config_base",
    "habitat/dataset": "graph_vln",
    "habitat/simulator": "graph",
}


def habitat_settings(config: Config, split: str | None = None) -> dict[str, Any]:
    """Returns what differs from the defaults in the `habitat` node. The default split is the last validation split."""
    ours = to_settings(config)
    benchmark = config.benchmark
    split = split or [benchmark.train_split, *benchmark.validation_splits][-1]
    node: dict[str, Any] = {
        "seed": config.seed,
        # The policy's own step limit ends an episode; a map policy's step can be many hops.
        "environment": {"max_episode_steps": 0, "iterator_options": {"shuffle": False}},
        "dataset": {
            "split": split,
            "benchmark": ours["benchmark"],
            "data": ours["data"],
            "episodes": config.eval.episodes,
        },
        "simulator": {
            "device": config.device,
            "data": ours["data"],
            "vision": ours["vision"],
            "training": split == benchmark.train_split,
        },
        "task": config.metric_options._asdict(),
    }
    if config.vision.objects:
        node["task"] |= {
            "lab_sensors": {uuid: {"type": "GraphObjectSensor"} for uuid in ("object_features", "object_boxes")},
            "measurements": {key: {"type": "GraphScore"} for key in ("rgs", "rgspl")},
        }
    return cast(dict, OmegaConf.to_container(OmegaConf.merge(node, config.habitat)))


def habitat_yaml(config: Config, split: str | None = None) -> str:
    """Returns the text of a file that habitat.get_config reads."""
    defaults = [{f"/{group}": name} for group, name in GROUPS.items()]
    document = {"defaults": [*defaults, "_self_"], "habitat": habitat_settings(config, split)}
    return "# For habitat.get_config and habitat.Benchmark, after `import habitat_sdb`.\n" + yaml.safe_dump(
        document, sort_keys=False
    )
