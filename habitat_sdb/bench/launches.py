"""How often an iteration launches work on a GPU and waits for it, counted on a simulated one."""

import dataclasses
from collections.abc import Iterator, Mapping
from functools import partial
from unittest.mock import patch

import torch

from habitat_sdb.bench.measuring import Result
from habitat_sdb.bench.policies import STATIC_BATCHES
from habitat_sdb.configs.schema import Config
from habitat_sdb.policies.runtime import compiler
from habitat_sdb.trainers.learner import Learner

# The counts do not depend on the width, and the simulation's time does.
_DUET = ["policy.width=24", "policy.feedforward_width=48", "policy.bert=null", "eval.batch_size=8"]
_ENVDROP = ["policy.width=24", "policy.word_width=8", "eval.batch_size=64"]
_FEATURE_WIDTH = 16
ROWS = {
    **dict.fromkeys(("duet_teacher", "duet_dagger", "duet_sdb_dagger", "duet_eval"), _DUET),
    **dict.fromkeys(("envdrop_teacher", "envdrop_eval"), _ENVDROP),
}
_ITERATIONS = 2


def count_launches(config: Config, workloads: Mapping[str, partial]) -> Iterator[tuple[str, Result]]:
    """Yields the launches and the waits of one iteration of each row."""
    for row in ROWS:
        launches, waits = count_row(config, row, workloads[row])
        yield f"launches_{row}", Result(launches, "launches/iteration")
        yield f"waits_{row}", Result(waits, "waits/iteration")


def count_row(config: Config, row: str, workload: partial) -> tuple[float, float]:
    """Returns the launches and waits of one training step without the optimiser, or of one evaluation batch."""
    from habitat_sdb.bench import simulated_gpu as gpu

    evaluates = row.endswith("_eval")
    overrides = [*workload.keywords.get("overrides", ()), *ROWS[row]]
    with (
        gpu.simulated_gpu(),
        patch.object(Learner, "update_weights", lambda self, factor: torch.zeros(())),
        # A graph is checked only on its first few calls, which a long run does not notice.
        patch.object(compiler, "check_against_eager", lambda *arguments: None),
        patch.object(compiler, "_say", lambda message: None),
    ):
        compiling = dataclasses.replace(config, compile=True)
        model, work = workload(compiling, gpu.GPU, overrides=overrides, width=_FEATURE_WIDTH)
        work(0)
        gpu.launches.clear()
        gpu.waits.clear()
        rounds = 1 if evaluates else _ITERATIONS
        for round in range(rounds):
            work(1 + round)
    if model.compiler.failure:
        raise RuntimeError(f"{row} fell back to eager steps: {model.compiler.failure}")
    iterations = STATIC_BATCHES if evaluates else rounds
    return gpu.launches.total() / iterations, gpu.waits.total() / iterations
