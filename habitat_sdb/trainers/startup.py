"""What a trainer says and checks before its first step."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from habitat_sdb import __version__
from habitat_sdb.common import distributed
from habitat_sdb.common.errors import UserError, counted
from habitat_sdb.common.tensors import resolve_device
from habitat_sdb.configs.schema import Config
from habitat_sdb.policies.model import Model
from habitat_sdb.runs.checkpoint import Checkpoint
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.runs.log import RunLog
from habitat_sdb.runs.progress import Progress

# NVIDIA's driver makes a file here for each GPU, whether or not PyTorch can use it.
_DEVICE_FILES = Path("/dev")


class Trained(NamedTuple):
    """What a trainer returns."""

    config: Config  # with all that the data decides filled in
    progress: Progress


def is_finished(run: RunFolder, resumed: Checkpoint | None, setting: str, length: int) -> bool:
    """Whether the run has been brought to its end at just this length."""
    step = resumed.progress.step if resumed else 0
    if step > length:
        raise UserError(
            f"{run.path} has reached {step:,}, past {setting}={length}. Raise that, or choose another --out."
        )
    return resumed is not None and step == length and not resumed.unfinished


def announce(log: RunLog, model: Model, resumed_at: int, amounts: Mapping[str, int]) -> None:
    """Begins the log with the settings, the device and the data. `amounts` counts what is trained on, by noun."""
    config = model.config
    device = resolve_device(model.config.device)
    if device.type == "cuda":
        where = f"{device} ({torch.cuda.get_device_name(device)})"
    else:
        where = f"the CPU ({counted(torch.get_num_threads(), 'thread')})"
    model.compiler.say = log.say
    log.open_dashboards(config)
    size = sum(weight.numel() for weight in model.policy.parameters() if weight.requires_grad)
    start = f"resumes {config.policy.name} from step {resumed_at:,}" if resumed_at else f"trains {config.policy.name}"
    ranks = counted(distributed.world_size(), "rank")
    log.say(f"habitat-sdb {__version__} {start} on {where}, {ranks}: {size:,} parameters")
    log.say(
        f"{config.benchmark.name}: {', '.join(counted(number, noun) for noun, number in amounts.items())}; "
        f"{config.vision.houses} pictures from {config.vision.source}; "
        f"data in {', '.join(config.data.roots) or 'the cache'}"
    )
    if config.device == "auto" and device.type == "cpu" and any(_DEVICE_FILES.glob("nvidia[0-9]*")):
        build = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
        log.say(
            f"WARNING: THIS MACHINE'S NVIDIA GPU IS NOT IN USE. PyTorch, {build}, cannot reach it. Check that "
            "`nvidia-smi` shows that version or a later one, and CUDA_VISIBLE_DEVICES. To mean the CPU, set device=cpu."
        )
