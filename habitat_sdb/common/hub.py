"""Files of pretrained models, by Hugging Face name or from a local folder."""

import os
import re
from pathlib import Path

from habitat_sdb.common.errors import UserError

# pathlib folds the two slashes into one.
_HUB_NAME = re.compile(r"hf:/+(?P<repository>[^/@]+/[^/@]+)(@(?P<revision>[^/]+))?(/(?P<file>.+))?/?")


def is_hub_name(path: str | os.PathLike[str]) -> bool:
    """Whether a path stands for a run on the Hugging Face Hub. A mistyped local path must never be looked up there."""
    return os.fspath(path).startswith("hf:/")


def download_run(name: str | os.PathLike[str]) -> Path:
    """Returns the cached folder or file of hf://OWNER/REPOSITORY[@REVISION][/FILE]."""
    from huggingface_hub import snapshot_download

    parts = _HUB_NAME.fullmatch(os.fspath(name))
    if not parts:
        raise UserError(f"{name} is not a Hugging Face name. Write hf://OWNER/REPOSITORY, then any @REVISION or /FILE.")
    file = parts["file"]
    try:
        folder = snapshot_download(
            parts["repository"], revision=parts["revision"], allow_patterns=[file or "checkpoints/*.safetensors"]
        )
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot get {parts['repository']} from the Hugging Face Hub ({type(error).__name__}). "
            "Check the name and the network, and `hf auth login` for a private one."
        ) from error
    if not Path(folder, file or "checkpoints").exists():
        raise UserError(
            f"{parts['repository']} holds no {file or 'checkpoints/'}. "
            "Upload a folder that `habitat-sdb export` wrote, or name a checkpoint: hf://OWNER/REPOSITORY/FILE."
        )
    return Path(folder, file or "")


def model_file(model: str, name: str) -> Path:
    """Returns the path of one of a model's files, which is downloaded unless `model` is a local folder."""
    if (Path(model) / name).is_file():
        return Path(model) / name
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model, name))
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot get {name} of the model '{model}' ({type(error).__name__}). "
            "Check the name and the network, or give a local folder that holds the file."
        ) from error


def weights_file(model: str) -> Path:
    """Returns the file itself if `model` names one, else its model.safetensors."""
    if Path(model).is_file():
        return Path(model)
    if model.endswith((".pth", ".ckpt", ".pt", ".bin")):
        raise UserError(
            f"{model} is not here, nor under pretrained/ in a data folder. "
            "docs/benchmarks.md says where to get it; policy.bert may name other weights."
        )
    return model_file(model, "model.safetensors")
