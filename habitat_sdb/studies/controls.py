"""The controls for a federation's personal models: the same episodes, with other weights in each house."""

from collections import Counter
from collections.abc import Iterator, Mapping

from habitat_sdb.common.tensors import resolve_device
from habitat_sdb.configs.schema import Config
from habitat_sdb.policies.runtime.personal import PersonalModels
from habitat_sdb.runs.checkpoint import POLICY, Checkpoint
from habitat_sdb.runs.clients import Weights, clients_folder, read_client
from habitat_sdb.trainers.evaluation import Evaluation, evaluate, open_env
from habitat_sdb.trainers.setup import read_training_set

# The split whose houses are the clients'.
CLIENTS_SPLIT = "val_seen"
GLOBAL_MODEL = "with the global model"
OTHER_MODEL = "with another house's model"


def evaluate_controls(checkpoint: Checkpoint, config: Config, own: Evaluation) -> Iterator[tuple[str, Evaluation]]:
    """Yields each control's name and its evaluation on the episodes of `own`, which the personal models made."""
    progress = checkpoint.progress
    if not progress.personal:
        return
    model = checkpoint.model(config, resolve_device(config.device))
    env = open_env(config, own.data, own.episodes, config.runner)
    yield GLOBAL_MODEL, evaluate(model._replace(personal=None), env, own.episodes)
    if len(progress.personal) < 2:
        return
    (training_set,) = config.benchmark.training_sets
    sizes = Counter(episode.scan for episode in read_training_set(training_set, config, own.data))
    lender_of = lenders({scan: sizes[scan] for scan in progress.personal})

    def weights_of(scan: str) -> Weights:
        return read_client(clients_folder(checkpoint.path), progress.clients[lender_of[scan]], ("weights",)).weights

    swapped = PersonalModels(model.policy, checkpoint.tensors(POLICY), set(lender_of), weights_of)
    yield OTHER_MODEL, evaluate(model._replace(personal=swapped), env, own.episodes)


def lenders(sizes: Mapping[str, int]) -> dict[str, str]:
    """Returns the house whose model each house borrows, given their numbers of training episodes.

    Neighbours in size swap, so that a borrowed model has had about as much training. An odd house out borrows from
    the one below it.
    """
    ordered = sorted(sizes, key=lambda scan: (sizes[scan], scan))
    lender_of = {ordered[-1]: ordered[-2]}
    for smaller, larger in zip(ordered[::2], ordered[1::2], strict=False):
        lender_of |= {smaller: larger, larger: smaller}
    return lender_of
