"""`python -m habitat_sdb.run`: habitat-baselines' own command line, on our experiments.

Habitat is imported late, since it brings in PyTorch, and the process must be tuned before that.
"""

import sys
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import OverrideParseException
from hydra.types import RunMode
from omegaconf import MISSING, DictConfig

from habitat_sdb.common import preemption
from habitat_sdb.common.errors import UserError
from habitat_sdb.common.process import tune_process
from habitat_sdb.configs.loading import EXPERIMENTS
from habitat_sdb.configs.schema import Config

_OUT = "habitat_baselines.checkpoint_folder"


@dataclass
class ConfigWithHabitat(Config):
    habitat: Any = MISSING
    habitat_baselines: Any = MISSING


@hydra.main(version_base=None, config_path=str(EXPERIMENTS), config_name="demo")
def main(config: DictConfig) -> None:
    from habitat.config.default import patch_config
    from habitat_baselines.run import execute_exp

    from habitat_sdb.common import distributed

    config.habitat_baselines.checkpoint_folder += _sweep_suffix()
    try:
        with distributed.process_group():
            execute_exp(patch_config(config), "eval" if config.habitat_baselines.evaluate else "train")
    except preemption.Preempted as stop:
        print(stop, file=sys.stderr)
        sys.exit(preemption.EXIT_STATUS)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}".replace("--out", _OUT))


def _sweep_suffix() -> str:
    """Gives each job of a sweep a folder of its own, unless the user's name for it already varies."""
    job = HydraConfig.get()
    swept = job.job.override_dirname
    interpolated = any(word.startswith(f"{_OUT}=") and "${" in word for word in job.overrides.task)
    if job.mode != RunMode.MULTIRUN or not swept or interpolated or _OUT in swept:
        return ""
    return "_" + quote(swept, safe="=,+")


def _add_own_overrides(words: list[str]) -> None:
    """Adds Habitat's nodes, and names a job by its swept settings alone, so that others may change on resuming."""
    places = [place for place, word in enumerate(words) if "=" in word and word[0] != "-"]
    own = ["+integration=habitat_baselines"]
    overrides = OverridesParser.create().parse_overrides([*own, *(words[place] for place in places)])
    fixed = [override.key_or_group for override in overrides if not override.is_sweep_override()]
    first = min(places, default=len(words))
    words[first:first] = [*own, f"hydra.job.config.override_dirname.exclude_keys={fixed}"]


if __name__ == "__main__":
    tune_process()
    from habitat.config.default import register_configs
    from habitat_baselines.config import default_structured_configs  # noqa: F401

    register_configs()
    ConfigStore.instance().store(name="habitat_sdb_schema", node=ConfigWithHabitat)
    try:
        _add_own_overrides(sys.argv)
    except OverrideParseException as error:
        sys.exit(f"error: Cannot read the setting {error.override}. Check its quotes.")
    main()
