"""The benchmarks by name, and the machine that they ran on."""

import platform
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec

import torch

from habitat_sdb.bench import agents, commands, growth, launches, pictures, policies, scale
from habitat_sdb.bench.measuring import Result
from habitat_sdb.configs.schema import Config

_SCENES = {"render": 1_000_000, "render_100k": 100_000, "render_10m": 10_000_000}
_TEACHER = ["train.sample_weight=0"]
# The paper's Q-Former and policy, around a language model that any machine can hold.
_SMALL_T5 = ["policy.blip=null", "policy.tokenizer=google/flan-t5-small", "policy.language_model=google/flan-t5-small"]
_duet_training = partial(policies.training, experiment="duet_r2r", width=768)

WORKLOADS: dict[str, partial[policies.Workload]] = {
    "duet_teacher": partial(_duet_training, overrides=_TEACHER),
    "duet_dagger": partial(_duet_training, overrides=[]),
    "duet_sdb_dagger": partial(_duet_training, overrides=["sdb.hypotheses=3"]),
    "duet_late_sdb_dagger": partial(_duet_training, overrides=["sdb.hypotheses=3", "sdb.form=late"]),
    "duet_eval": partial(policies.evaluating, experiment="duet_r2r", width=768),
    "duet_sdb_eval": partial(policies.evaluating, experiment="duet_sdb_r2r", width=768),
    "duet_late_sdb_eval": partial(
        policies.evaluating, experiment="duet_sdb_r2r", overrides=["sdb.form=late"], width=768
    ),
    "goat_teacher": partial(
        policies.training, experiment="goat_r2r", overrides=[*_TEACHER, "train.batch_size=8"], width=768
    ),
    "goat_eval": partial(policies.evaluating, experiment="goat_r2r", width=768),
    "navgpt2_teacher": partial(
        policies.training, experiment="navgpt2_r2r", overrides=[*_TEACHER, *_SMALL_T5], width=768
    ),
    "navgpt2_eval": partial(
        policies.evaluating, experiment="navgpt2_r2r", overrides=[*_SMALL_T5, "eval.batch_size=8"], width=768
    ),
    "navgpt2_eval_seen": partial(
        policies.evaluating,
        experiment="navgpt2_r2r",
        overrides=[*_SMALL_T5, "eval.batch_size=8"],
        width=768,
        repeat=True,
    ),
    "envdrop_teacher": partial(policies.training, experiment="envdrop_r2r", overrides=_TEACHER, width=2048),
    "envdrop_eval": partial(policies.evaluating, experiment="envdrop_r2r", width=2048),
}
BENCHMARKS: dict[str, Callable[[Config, torch.device], Result]] = {
    **{name: partial(pictures.render, triangles=triangles) for name, triangles in _SCENES.items()},
    **{
        f"{name}_habitat_sim_{cameras}": partial(pictures.render_habitat_sim, cameras=cameras, triangles=triangles)
        for name, triangles in _SCENES.items()
        for cameras in (36, 6)
    },
    "live": pictures.live,
    "encoder_alone": pictures.encoder_alone,
    **{name: partial(policies.decision_rate, workload=workload) for name, workload in WORKLOADS.items()},
    "pfednavi_round": partial(policies.federated_round, method="pfednavi"),
    "fedvln_round": partial(policies.federated_round, method="fedvln"),
}
# These give several results each.
SERIES: dict[str, Callable[[Config], Iterator[tuple[str, Result]]]] = {
    "launches": partial(launches.count_launches, workloads=WORKLOADS),
    **{f"commands_{size}": partial(commands.time_commands, size=size) for size in commands.SIZES},
    **{f"growth_{kind}": partial(growth.time_growth, kind=kind) for kind in growth.KINDS},
    "agents": agents.time_agents,
    "agent_jobs": agents.time_jobs,
    "scale": scale.time_scale,
}
_DEFAULT = (
    *("render", "live", "duet_teacher", "duet_dagger", "duet_sdb_dagger", "duet_eval"),
    *("envdrop_teacher", "envdrop_eval", "pfednavi_round"),
)
# Each of ours beside what it is compared with.
PEERS = {
    **{name: (f"{name}_habitat_sim_36", f"{name}_habitat_sim_6") for name in _SCENES},
    "live": ("encoder_alone",),
    "pfednavi_round": ("fedvln_round",),
}


def with_peers(names: list[str]) -> list[str]:
    """Returns the named benchmarks, each followed by those of its peers that can run here."""
    have_sim = find_spec("habitat_sim") is not None
    chosen = []
    for name in names or _DEFAULT:
        chosen += [name, *(peer for peer in PEERS.get(name, ()) if have_sim or "habitat_sim" not in peer)]
    return list(dict.fromkeys(chosen))


def measure(name: str, config: Config, device: torch.device) -> Iterator[tuple[str, Result]]:
    """Runs one benchmark and yields its results by name."""
    if name in SERIES:
        yield from SERIES[name](config)
    else:
        yield name, BENCHMARKS[name](config, device)


def ratios(results: dict[str, Result]) -> dict[str, Result]:
    """Returns each result divided by each of its peers' that was measured."""
    return {
        f"{name}_vs_{peer.removeprefix(f'{name}_')}": Result(results[name].value / results[peer].value, "x")
        for name, peers in PEERS.items()
        for peer in peers
        if name in results and peer in results
    }


def describe_machine(device: torch.device) -> dict[str, str | int]:
    """Returns the device and the versions that the figures depend on."""
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} CPU",
        "threads": torch.get_num_threads(),
        "python": platform.python_version(),
        "torch": torch.__version__,
    }
