"""Small generated inputs. Those used by tests/assets/reference_*.json must not change."""

import json
import re
import sys
import zlib
from typing import NamedTuple

import msgspec
import numpy as np
import torch
from safetensors.torch import load_file
from tokenizers import BertWordPieceTokenizer

from habitat_sdb.common.randomness import seeds_from_texts
from habitat_sdb.common.tensors import select_rows
from habitat_sdb.configs.data import DataConfig
from habitat_sdb.configs.loading import load_config
from habitat_sdb.data.episodes import Episode
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.data.houses import House
from habitat_sdb.envs.batched_env import BatchedEnv
from habitat_sdb.envs.nav_graphs import NavGraphs
from habitat_sdb.envs.scene_assets import SceneAssets
from habitat_sdb.policies.model import build_model
from habitat_sdb.runs.checkpoint import Checkpoint
from habitat_sdb.trainers.feedback import argmax
from habitat_sdb.trainers.prediction import Traces
from habitat_sdb.trainers.rollout import RolloutOptions, rollout, shapes_for
from habitat_sdb.vision.features import FeatureSource

CPU = torch.device("cpu")
FEATURES = 12
TEXTS = [
    "Walk past the piano.",
    "Cross the kitchen, then enter the office and stop by the bed.",
    "Wait in the library.",
]
TINY_DUET = ["policy.width=16", "policy.feedforward_width=24", "policy.cross_layers=2", "policy.max_steps=8"]


def seeded(name, shape, scale=1.0):
    """RandomState's streams are frozen, unlike Generator's and PyTorch's."""
    return torch.from_numpy(np.random.RandomState(zlib.crc32(name.encode())).normal(0, scale, shape)).float()


def random_house(seed, size=24):
    """Viewpoints at uneven heights, joined to those nearby and in a chain so that all are reachable."""
    position = (np.random.RandomState(seed).uniform(0, 1, (size, 3)) * (14, 8, 2)).round(3)
    position = position[np.argsort(position[:, 0])]
    joined = (np.linalg.norm(position[:, None] - position, axis=2) < 3) | np.eye(size, k=1, dtype=bool)
    joined = (joined | joined.T) & ~np.eye(size, dtype=bool)
    return House(f"house{seed}", [f"v{index}" for index in range(size)], position, joined)


def random_episodes(houses, count=6):
    episodes = []
    for number in range(count):
        house = houses[number % len(houses)]
        path = tuple(house.shortest_route(number % 5, len(house) - 1 - number % 7))
        episodes.append(Episode(f"{number}_0", house.scan, TEXTS[number % 3], 0.9 * number, path))
    return episodes


def make_env(houses, width=FEATURES):
    features = torch.cat([seeded(house.scan, (len(house), 36, width)) for house in houses])
    return BatchedEnv(SceneAssets(DataFolder(DataConfig()), NavGraphs(houses, CPU), FeatureSource(features)))


def tiny_model(*overrides, seed=0, scramble=True, feature_width=FEATURES):
    """With `scramble`, every weight is random and large, so that no path through the network is idle."""
    torch.manual_seed(seed)
    sizes = [] if any(override.startswith("policy=") for override in overrides) else TINY_DUET
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *sorted(set(re.findall(r"\w+|[,.]", " ".join(TEXTS).lower())))]
    tokenizer = BertWordPieceTokenizer({word: index for index, word in enumerate(words)}).to_str()
    model = build_model(load_config("demo", [*sizes, *overrides]), feature_width, tokenizer)
    if scramble:
        with torch.no_grad():
            for name, parameter in model.policy.named_parameters():
                parameter += seeded(f"{seed}{name.removeprefix('host.')}", parameter.shape, 0.25)
    model.policy.eval()
    return model


class Step(NamedTuple):
    rows: torch.Tensor
    action_viewpoint_BA: torch.Tensor
    logits_BA: torch.Tensor
    extras: dict


class Played(list):
    """The live episodes' outputs at each step. It also has their `trajectories`, named `objects` and `thoughts`."""


def play(model, env, episodes, feedback=argmax, seeds=None, **options):
    seeds = seeds_from_texts([episode.instruction for episode in episodes], 0) if seeds is None else seeds
    with shapes_for(model, env):
        recorded = rollout(
            model, env, episodes, seeds, RolloutOptions(feedback, model.config.policy.max_steps, **options)
        )
    trajectory, played = recorded.trajectory, Played()
    columns = Step(
        trajectory.episode_D,
        trajectory.offer.action_viewpoint_BA,
        trajectory.output.logits_BA,
        trajectory.output.extras,
    )
    for step in range(int(trajectory.step_D[trajectory.live_D].max()) + 1):
        played.append(select_rows(columns, (trajectory.live_D & (trajectory.step_D == step)).nonzero()[:, 0]))
    traces = Traces(episodes, recorded, CPU)
    played.trajectories = [[episode.path[0], *hops] for episode, hops in zip(episodes, traces.hops(), strict=True)]
    played.objects, played.thoughts = traces.named_objects(), recorded.thoughts
    return played


def start(env, episodes):
    return env.reset(episodes, torch.arange(len(episodes)))


def logits_by_episode(choices, count):
    """For each episode and step, the logit of each viewpoint on offer; -1 is stop."""
    steps = [[] for _ in range(count)]
    for choice in choices:
        for row, options, logits in zip(
            choice.rows, choice.action_viewpoint_BA.tolist(), choice.logits_BA.tolist(), strict=True
        ):
            steps[row].append({o: logit for o, logit in zip(options, logits, strict=True) if logit > -np.inf})
    return steps


def psnr(ours, expected):
    return 10 * np.log10(255**2 / max(np.mean((np.asarray(ours, float) - np.asarray(expected, float)) ** 2), 1e-9))


def save_tiny_encoder(folder, seed=0):
    """A two-block ViT for 16-pixel views, as the folder that timm saves for the hub."""
    import timm

    torch.manual_seed(seed)
    sizes = {"img_size": 16, "patch_size": 8, "embed_dim": 12, "depth": 2, "num_classes": 5}
    network = timm.create_model("vit_tiny_patch16_224", pretrained_cfg_overlay={"input_size": (3, 16, 16)}, **sizes)
    timm.models._hub.save_for_hf(network, str(folder), model_args=sizes, safe_serialization=True)
    return folder


def reference_weights(reference):
    shapes = reference["shapes"].items()
    return {name: seeded(name, shape, 0.3) + (len(shape) == 1 and name.endswith("weight")) for name, shape in shapes}


def assert_walks_like(reference, model, env, episodes):
    with torch.no_grad():
        played = play(model, env, episodes)
    walked = logits_by_episode(played, len(episodes))
    assert played.trajectories == [episode["trail"] for episode in reference["episodes"]]
    ours = [[{str(viewpoint): logit for viewpoint, logit in step.items()} for step in steps] for steps in walked]
    torch.testing.assert_close(ours, [episode["logits"] for episode in reference["episodes"]], atol=1e-4, rtol=0)


def command(*arguments):
    """For running the command line in a process of its own."""
    return [sys.executable, "-m", "habitat_sdb", *map(str, arguments)]


def stored_weights(run):
    """Everything in the latest checkpoint, clients' state too."""
    checkpoint = Checkpoint.open(run / "checkpoints" / "latest.safetensors")
    return {path.name: load_file(path) for path in (checkpoint.path, *checkpoint.client_files)}


def write_lmdb(folder, records):
    """A store as the reference code writes one, with arrays in msgpack-numpy's form."""
    import lmdb

    def packed(array):
        return {b"nd": True, b"type": array.dtype.str, b"kind": b"", b"shape": array.shape, b"data": array.tobytes()}

    folder.mkdir(parents=True)
    with lmdb.open(str(folder), map_size=1 << 28) as store, store.begin(write=True) as transaction:
        for key, record in records.items():
            transaction.put(key.encode(), msgspec.msgpack.encode(record, enc_hook=packed))
    return folder


def write_patch_tokens(root, houses):
    """NavGPT-2's download: 5 tokens for each view with a neighbour, in the views' order, and the index to them."""
    records, listed = {}, {}
    for house in houses:
        edges = house.edges
        for source, viewpoint in enumerate(house.viewpoints):
            key = f"{house.scan}_{viewpoint}"
            own = edges.source_E == source
            views = sorted(set(edges.view_E[own].tolist()))
            records[key] = seeded(key, (len(views), 5, 16)).half().numpy()
            neighbours = zip(edges.target_E[own], edges.view_E[own].tolist(), strict=True)
            listed[key] = {
                house.viewpoints[n]: [view, views.index(view), 1.0, 0, 0, [0, 0, 0]] for n, view in neighbours
            }
    write_lmdb(root / "R2R" / "features" / "MP3D_eva_clip_g_can.lmdb", records)
    (root / "R2R" / "annotations").mkdir(exist_ok=True)
    (root / "R2R" / "annotations" / "scanvp_candidates.json").write_text(json.dumps(listed))
    return records, listed
