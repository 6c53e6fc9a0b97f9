"""Timing `eval --agent`, and a stock Habitat environment with and without cameras."""

import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from habitat_sdb.bench.measuring import Result, median_rate, rate
from habitat_sdb.configs.schema import Config

_HOPS = 5
_CAMERAS = "habitat.simulator.agents.main_agent.sim_sensors"
_CPU = torch.device("cpu")


class RandomAgent:
    """Makes five random hops and stops."""

    def reset(self) -> None:
        self._hops = 0

    def act(self, observations: Any) -> int:
        self._hops += 1
        return random.choice(observations["candidates"]).action if self._hops <= _HOPS else 0


class LookingAgent(RandomAgent):
    def act(self, observations: Any) -> int:
        _ = observations["candidate_rgb"]
        return super().act(observations)


class SleepingAgent(RandomAgent):
    """Waits a second at each step, as if for a model."""

    def act(self, observations: Any) -> int:
        time.sleep(1)
        return super().act(observations)


def time_jobs(config: Config) -> Iterator[tuple[str, Result]]:
    """Times whole commands on 100 of the demo's episodes. With one job, the agent sleeps for ten minutes."""
    _command_seconds("RandomAgent", "demo", "eval.episodes=1")
    seconds = {}
    for jobs in (16, 1):
        seconds[jobs] = _command_seconds("SleepingAgent", "demo", "eval.episodes=100", f"--jobs={jobs}")
        yield f"agent_jobs_{jobs}", Result(seconds[jobs], "s")
    yield "agent_jobs_speedup", Result(seconds[1] / seconds[16], "x")


def time_agents(config: Config) -> Iterator[tuple[str, Result]]:
    """Times whole commands on R2R's test split, and then steps in the demo's houses."""
    data = [f"--data={root}" for root in config.data.roots]
    for name, settings in (("agent_r2r_test_10", ["eval.episodes=10"]), ("agent_r2r_test", [])):
        yield name, Result(_command_seconds("RandomAgent", "duet_r2r", "--split=test", *settings, *data), "s")
    _look(32)  # This imports Habitat and loads the scenes.
    for side in (224, 1024):
        yield f"agent_pictures_{side}", Result(rate(partial(_look, side), _CPU), "steps/s")
    yield "habitat_env", _step_rate({})
    for side in (128, 1024):
        size = {"width": side, "height": side}
        cameras = {
            f"{_CAMERAS}.rgb_sensor": {"type": "HabitatSimRGBSensor", **size},
            f"{_CAMERAS}.depth_sensor": {"type": "HabitatSimDepthSensor", **size},
        }
        yield f"habitat_env_rgbd_{side}", _step_rate(cameras)
    yield "habitat_env_map", _step_rate({"habitat.task.measurements.top_down_map.type": "TopDownMap"})


def _command_seconds(agent: str, *arguments: str) -> float:
    with tempfile.TemporaryDirectory() as out:
        command = ["eval", *arguments, f"--agent={__name__}:{agent}", f"--out={out}"]
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "habitat_sdb", *command], check=True, capture_output=True)
        return time.perf_counter() - start


def _look(side: int) -> int:
    """Evaluates an agent that reads its candidates' pictures, and returns the number of steps."""
    from habitat_sdb.api.agents import evaluate_agent

    settings = {"eval.episodes": 40, "vision.width": side, "vision.height": side}
    with tempfile.TemporaryDirectory() as out:
        return len(evaluate_agent(LookingAgent, "demo", settings, out=out).episodes) * (_HOPS + 1)


def _step_rate(settings: dict[str, Any]) -> Result:
    from habitat_sdb.envs.habitat.dataset import GraphDataset
    from habitat_sdb.envs.habitat.runner import quiet_env
    from habitat_sdb.envs.habitat.schemas import habitat_config

    config = habitat_config("demo", settings | {"habitat.task.features_on_demand": True})
    agent = RandomAgent()
    with quiet_env(config, GraphDataset(config.habitat.dataset)) as env:

        def run_episode(_: int) -> int:
            observations = env.reset()
            agent.reset()
            while not env.episode_over:
                observations = env.step(agent.act(observations))
            return _HOPS + 1

        return Result(median_rate(run_episode, _CPU, seconds=2), "steps/s")
