"""Running an agent through episodes in a stock Habitat environment."""

import traceback
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import habitat

from habitat_sdb.agents.folder import EpisodeRecord
from habitat_sdb.agents.loading import Agent, describe_error
from habitat_sdb.agents.threads import Jobs
from habitat_sdb.common.disk_cache import digest
from habitat_sdb.common.errors import UserError
from habitat_sdb.data.episodes import Episode
from habitat_sdb.envs.habitat.dataset import wrap_episodes
from habitat_sdb.envs.habitat.houses import Houses
from habitat_sdb.envs.habitat.measures import added_measures
from habitat_sdb.envs.habitat.on_demand import PICTURE_UUIDS, PLAIN_UUIDS, GraphObservations
from habitat_sdb.envs.habitat.task import InvalidAction
from habitat_sdb.envs.observation import FEATURE_UUIDS
from habitat_sdb.policies.runtime.decisions import Decision
from habitat_sdb.runs.inputs import episodes_digest, split_digests

EPISODE = "episode"
PICTURES = "pictures"
FEATURES = "features"
OBJECTS = "objects"
_INPUT_OF = dict.fromkeys(PICTURE_UUIDS, PICTURES) | dict.fromkeys(FEATURE_UUIDS, FEATURES) | {"objects": OBJECTS}


class InputDigests:
    """Works out the digests by which a resumed evaluation knows that an episode's data is unchanged."""

    def __init__(self, houses: Houses) -> None:
        self._houses = houses
        self._by_house: dict[tuple[str, str], str] = {}

    def of(self, kind: str, episode: Episode) -> str:
        houses = self._houses
        if kind == EPISODE:
            return episodes_digest([episode], houses.data)
        if (kind, episode.scan) not in self._by_house:
            if kind == OBJECTS:
                first = houses.graphs.first_node[episode.scan]
                value = digest(houses.objects[first : first + len(houses.data.house(episode.scan))])
            else:
                vision = houses.picture_vision if kind == PICTURES else houses.vision
                _, files = split_digests("", [episode], vision, houses.data).values()
                value = digest(vision.identity, files)
            self._by_house[kind, episode.scan] = value
        return self._by_house[kind, episode.scan]


class EpisodeRunner:
    """One agent in one environment. The agent runs in the job's thread, and the environment through `jobs.call`."""

    def __init__(self, agent: Agent, env: habitat.Env, jobs: Jobs, digests: InputDigests) -> None:
        self.agent = agent
        self._env = env
        self._jobs = jobs
        self._digests = digests

    def run(self, episode: Episode, after_step: Callable[[], None]) -> EpisodeRecord:
        """Returns what the agent did. An error of the agent's is recorded, and one of the environment's is raised."""
        self._decisions: list[Decision] = []
        self._thoughts: list[str] = []
        self._blocked = 0
        self._inputs = {EPISODE}
        self._fault: Exception | None = None
        observations = self._jobs.call(partial(self._reset, episode))
        failure: BaseException | None = None
        try:
            self.agent.reset()
            while not self._env.episode_over:
                action = self.agent.act(observations)
                observations = self._jobs.call(partial(self._step, action))
                after_step()
        except (Exception, SystemExit) as error:
            failure = error
        # An agent that caught the environment's error, such as a missing scene, would be scored as if it had seen.
        if self._fault:
            raise self._fault
        return self._jobs.call(partial(self._record, episode, failure))

    def _reset(self, episode: Episode) -> GraphObservations:
        (self._env.current_episode,) = wrap_episodes([episode], self._env.sim.houses.data)
        observations = self._env.reset()
        if any(getattr(value, "ndim", 0) >= 3 for value in observations.values()):
            self._inputs.add(PICTURES)
        return self._for_agent(observations)

    def _step(self, action: Any) -> GraphObservations:
        trajectory = self._env.sim.trajectory
        length = len(trajectory)
        try:
            observations = self._env.step(action)
        except InvalidAction:
            raise
        except Exception as error:
            self._fault = error
            raise
        if isinstance(action, Mapping) and action.get("thought"):
            self._thoughts.append(_storable(str(action["thought"])))
        # A step into a wall is no decision of its own, so its thought goes with the next one.
        if len(trajectory) > length:
            self._decide(trajectory[length:])
        elif not self._env.task.is_stop_called:
            self._blocked += 1
        return self._for_agent(observations)

    def _decide(self, route: list[int]) -> None:
        self._decisions.append(Decision(route, thought="\n".join(self._thoughts) or None))
        self._thoughts = []

    def _for_agent(self, observations: GraphObservations) -> GraphObservations:
        """Returns the observations with the cheap ones among the keys, and the rest made in the simulator's thread."""

        def make(uuid: str) -> Any:
            try:
                value = self._jobs.call(partial(observations.make, uuid))
            except (UserError, OSError, MemoryError) as error:
                self._fault = error
                raise
            self._inputs.add(_INPUT_OF[uuid])
            return value

        return GraphObservations({uuid: observations[uuid] for uuid in PLAIN_UUIDS} | observations, make)

    def _record(self, episode: Episode, failure: BaseException | None) -> EpisodeRecord:
        inputs = {kind: self._digests.of(kind, episode) for kind in sorted(self._inputs)}
        if failure:
            error = _storable(describe_error(failure))
            if error == "NotImplementedError":
                error += f": {traceback.extract_tb(failure.__traceback__)[-1].name}()"
            where = _storable("".join(traceback.format_exception(failure)))
            stop = Decision([], thought=f"The agent failed with {error}")
            return EpisodeRecord(episode.instr_id, inputs, [stop], error=error, traceback=where)
        stopped = self._env.task.is_stop_called
        if stopped or not self._decisions:
            self._decide([])
        return EpisodeRecord(
            episode.instr_id,
            inputs,
            self._decisions,
            self._env.sim.predicted_object,
            dict(added_measures(self._env)),
            cut_off=not stopped,
            blocked=self._blocked,
        )


def _storable(text: str) -> str:
    """A model's answer may end in half a character, which UTF-8 cannot hold."""
    return text.encode(errors="replace").decode()
