"""Optimiser steps on a set of episodes. Everything random follows from the seed and the step's number."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from habitat_sdb.common import distributed
from habitat_sdb.common.errors import UserError
from habitat_sdb.common.timing import stopwatch
from habitat_sdb.configs.training import TrainConfig
from habitat_sdb.data.episode_table import house_numbers
from habitat_sdb.data.episodes import Episode, resample_goal
from habitat_sdb.envs.batched_env import BatchedEnv
from habitat_sdb.policies.layers.cpu_kernels import summed_gradients
from habitat_sdb.policies.model import Model
from habitat_sdb.trainers.hypothesis_log import with_shares
from habitat_sdb.trainers.objectives import OBJECTIVES, Loss, Objective, backpropagated, episodes_per_iteration
from habitat_sdb.trainers.rollout import enable_compiling

_ITERATIONS_THAT_REPAY_COMPILING = 5000
# A recurrent head is compiled once for each step of an episode, which takes that much longer.
_RECURRENT_COMPILE_FACTOR = 10
# Its square root vanishes in float32 beside RMSprop's eps, so it changes no update.
_SQUARE_AVERAGE_FLOOR = 1e-36


class EpisodeSampler:
    """Deals out episodes in shuffled epochs. With `houses_at_once`, an epoch takes that many houses at a time."""

    def __init__(self, episodes: Sequence[Episode], seed: int, houses_at_once: int | None = None) -> None:
        self.episodes = episodes
        self.seed = seed
        self._houses_at_once = houses_at_once
        self._epoch_order = lru_cache(2)(self._shuffled)

    def at(self, count: int, step: int) -> list[Episode]:
        """Returns the episodes of a step, where every step takes `count` of them."""
        places = (divmod(place, len(self.episodes)) for place in range(step * count, (step + 1) * count))
        return [self.episodes[self._epoch_order(epoch)[index]] for epoch, index in places]

    def _shuffled(self, epoch: int) -> np.ndarray:
        rng = np.random.default_rng([self.seed, 0, epoch])
        order_N = rng.permutation(len(self.episodes))
        if not self._houses_at_once:
            return order_N
        house_N = house_numbers(self.episodes)
        group_N = (rng.permutation(house_N.max() + 1) // self._houses_at_once)[house_N]
        return order_N[group_N[order_N].argsort(kind="stable")]


def lr_factor(config: TrainConfig, step: int) -> float:
    """Returns the share of `train.lr` that the warm-up and the schedule give a step."""
    done = step / config.iterations
    decay = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[config.schedule]
    return min((step + 1) / (config.warmup + 1), decay)


def _optimiser(config: TrainConfig, groups: list[dict], device: torch.device) -> torch.optim.Optimizer:
    """Returns the optimiser. On a GPU it keeps its step counts and rates there, so that a CUDA graph can capture it."""
    capturable = device.type == "cuda"
    if capturable:
        groups = [group | {"lr": torch.full((), group.get("lr", config.lr), device=device)} for group in groups]
    shared: dict[str, Any] = {"lr": config.lr, "weight_decay": config.weight_decay, "capturable": capturable}
    if config.optimiser == "rmsprop":
        optimiser = torch.optim.RMSprop(groups, foreach=True, **shared)
        if not capturable:
            optimiser.register_step_pre_hook(_floor_square_averages)
        return optimiser
    return torch.optim.AdamW(groups, betas=(0.9, config.beta2), fused=True, **shared)


def _floor_square_averages(optimiser: torch.optim.Optimizer, *_: object) -> None:
    """Keeps RMSprop's averages for unused words above zero, whose square root is 15 to 30 times slower on a CPU."""
    for state in optimiser.state.values():
        state["square_avg"].clamp_min_(_SQUARE_AVERAGE_FLOOR)


class Learner:
    """Holds the optimiser, and takes one step at a time. Steps walk in `env`, which may be replaced between them."""

    def __init__(
        self, model: Model, env: BatchedEnv, objective: Objective | None = None, iterations: int | None = None
    ) -> None:
        """`iterations` is the whole run's number of steps, if that is not `train.iterations`."""
        config = model.config.train
        self.model = model
        self.env = env
        self._objective = objective or OBJECTIVES[config.objective]
        policy = model.policy
        factor = _RECURRENT_COMPILE_FACTOR if getattr(policy, "recurrent", False) else 1
        repays = (iterations or config.iterations) >= factor * _ITERATIONS_THAT_REPAY_COMPILING
        enable_compiling(model, env, repays)
        named = policy.parameter_groups()
        overrides = policy.optimiser_overrides()
        plain = [parameter for name, group in named.items() if name not in overrides for parameter in group]
        groups: list[dict] = [{"params": plain}, *({"params": named[name], **overrides[name]} for name in overrides)]
        self._rates = [group.get("lr", config.lr) for group in groups]
        self.optimiser = _optimiser(config, groups, env.graphs.device)
        self._clipped = [[p for name in names for p in named[name]] for names in policy.clipped_groups()]
        self._sums: defaultdict[str, Tensor | float] = defaultdict(float)
        self._counts = Counter[str]()
        # There is room for every training set's sampler, and one more.
        samplers = len(model.config.benchmark.training_sets) + 1
        self._samplers: LRUCache[tuple[int, int], EpisodeSampler] = LRUCache(samplers)
        self.decisions = 0

    def draw(self, episodes: Sequence[Episode], count: int, seed: int, step: int) -> tuple[list[Episode], Tensor]:
        """Returns this rank's shard of a step's batches and each episode's seed on the CPU, and seeds dropout."""
        config = self.model.config
        device = self.env.graphs.device
        batch = self._sampler(episodes, seed).at(count, step)
        seeds = np.random.default_rng([seed, 1, step]).integers(2**32, size=count)
        shortest = config.paper.shortest_route_teacher
        if shortest or any(episode.target for episode in batch):
            rng = np.random.default_rng([seed, 3, step])
            houses = self.env.graphs.house_named
            batch = [resample_goal(episode, houses[episode.scan], rng, shortest) for episode in batch]
        shard = self._shard(count)
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        generator.manual_seed(int(seeds[shard[0]]))
        return [batch[place] for place in shard], torch.from_numpy(seeds[shard])

    def _shard(self, count: int) -> list[int]:
        size = self.model.config.train.batch_size
        if size < distributed.world_size():
            raise UserError(
                f"train.batch_size is for all {distributed.world_size()} ranks together, so it must be at least that."
            )
        return [place for first in range(0, count, size) for place in distributed.shard(range(first, first + size))]

    def _sampler(self, episodes: Sequence[Episode], seed: int) -> EpisodeSampler:
        # A sampler holds its episodes, so their id cannot pass to others while it is kept.
        key = id(episodes), seed
        if key not in self._samplers:
            self._samplers[key] = EpisodeSampler(episodes, seed, self.model.config.train.houses_at_once)
        return self._samplers[key]

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        """Sets up the precision and the compiler for working out one loss within the block."""
        self.model.compiler.finish_backward()
        with summed_gradients(), self.model.autocast(self.env.graphs.device):
            yield

    def step(self, episodes: Sequence[Episode], seed: int, step: int, factor: float = 1.0) -> None:
        """Takes one optimiser step on the batch that `seed` and `step` draw, at `factor` times the learning rate."""
        count = episodes_per_iteration(self.model.config.train)
        batch, seed_B = self.draw(episodes, count, seed, step)
        coming = self._sampler(episodes, seed).at(count, step + 1)
        self.env.prefetch([*batch, *(coming[place] for place in self._shard(count))])
        if not self.model.policy.training:
            self.model.policy.train()
        differentiate = partial(self._differentiate, batch, seed_B)
        # A graph may also fail in its backward pass. Only a lone rank can start the step again.
        alone = distributed.world_size() == 1
        loss = self.model.compiler.or_eagerly("step", differentiate, differentiate) if alone else differentiate()
        with stopwatch.section("policy"):
            norm = self.update_weights(factor)
        for name, value in {"loss": loss.total.detach(), **loss.parts, "grad_norm": norm}.items():
            self._sums[name] += value
            self._counts[name] += 1
        self.decisions += loss.decisions

    def _differentiate(self, batch: Sequence[Episode], seed_B: Tensor) -> Loss:
        # A CUDA graph reuses the memory of the last step's gradients.
        self.optimiser.zero_grad()
        with self.forward_pass():
            loss = self._objective(self.model, self.env, batch, seed_B)
        loss = backpropagated(loss)
        self.model.compiler.finish_backward()
        return loss

    def update_weights(self, factor: float) -> Tensor:
        """Clips the gradients and steps at `factor` times the learning rate. Returns a rank's share of their norm."""
        distributed.sum_gradients([p for group in self.optimiser.param_groups for p in group["params"]])
        limit = self.model.config.train.max_grad_norm
        norms = [torch.nn.utils.clip_grad_norm_(part, limit, foreach=True) for part in self._clipped]
        for group, rate in zip(self.optimiser.param_groups, self._rates, strict=True):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate * factor)
            else:
                group["lr"] = rate * factor
        self.optimiser.step()
        return torch.stack(norms).norm() / distributed.world_size()

    def take_means(self) -> dict[str, float]:
        """Returns the losses' means since the last call. Only now does the host wait to read them from the GPU."""
        means = {
            name: float(distributed.all_reduce(torch.as_tensor(total))) / self._counts[name]
            for name, total in self._sums.items()
        }
        self._sums.clear()
        self._counts.clear()
        return with_shares(means)
