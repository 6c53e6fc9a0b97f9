"""`python -m habitat_sdb.study`: one trial of a study as a Hydra application, for Hydra's launchers."""

import sys
from dataclasses import dataclass, field

import hydra
from hydra.core.config_store import ConfigStore
from omegaconf import MISSING

from habitat_sdb.cli.main import main as command_line
from habitat_sdb.common import preemption
from habitat_sdb.common.process import tune_process


@dataclass
class Job:
    """The settings of one trial. They are the options of `habitat-sdb study`."""

    name: str = MISSING
    arm: int = 0
    seed: int = 0
    scale: str = "paper"
    out: str = "runs/${name}"
    settings: list[str] = field(default_factory=list)


ConfigStore.instance().store(name="study_job", node=Job)


@hydra.main(version_base=None, config_name="study_job")
def main(job: Job) -> None:
    """Runs the trial through the command line, as `study --jobs` does for each of its own."""
    options = [f"--{name}={getattr(job, name)}" for name in ("arm", "seed", "scale", "out")]
    status = command_line(["study", job.name, *job.settings, *options])
    if status == preemption.EXIT_STATUS:
        # Hydra goes on to the next job after an exception.
        sys.exit(status)
    if status:
        raise RuntimeError(f"Arm {job.arm} with seed {job.seed} failed.")


if __name__ == "__main__":
    tune_process()
    main()
