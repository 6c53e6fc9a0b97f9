"""What a report shows: agents' results on a split, and each federation's results in its clients' houses."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from habitat_sdb.configs.schema import Config, MetricOptions
from habitat_sdb.data.episodes import Episode, has_goals
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.data.predictions import Predictions
from habitat_sdb.drawing.trace import EpisodeTrace
from habitat_sdb.envs.metrics import Scores, score_predictions

# Green and red are kept for the reference path, success and failure. The first two are the videos' hues.
COLOURS = ("#d95f02", "#0b62c4", "#7b3fb8", "#c2277f", "#0089a8", "#8c5a1e", "#4b5563", "#998100")


@dataclass(frozen=True, eq=False)
class AgentResults:
    """One agent's traces and scores by episode, with what is known of how it was made."""

    name: str
    colour: str
    traces: dict[str, EpisodeTrace]
    scores: dict[str, Scores]  # empty on a test split
    about: str = ""
    config: Config | None = None  # None for a bare predictions file
    log: list[dict[str, Any]] = field(default_factory=list)
    run_name: str = ""  # that of the run whose log this is
    is_changed: bool = False  # whether its settings are other than those that the log was made with
    step: int | None = None  # that of the checkpoint
    names_by_house: dict[str, str] = field(default_factory=dict)  # where its name depends on the house

    def logged(self, kind: str) -> list[dict[str, Any]]:
        return [row for row in self.log if row["kind"] == kind]


def as_trained(agents: Sequence[AgentResults]) -> list[AgentResults]:
    """Returns each of the agents' runs once, under its own name, for the figures that are drawn from logs.

    A run that is shown only with changed settings gets a colour of its own, while there are any left.
    """
    spare = iter(COLOURS[len(agents) :])
    runs = []
    for name in dict.fromkeys(agent.run_name for agent in agents if agent.log):
        agent = min((agent for agent in agents if agent.run_name == name), key=lambda agent: agent.is_changed)
        runs.append(replace(agent, name=name, colour=next(spare, agent.colour) if agent.is_changed else agent.colour))
    return runs


class Comparison(NamedTuple):
    """Some agents on one split. `episodes` holds those that any of them ran."""

    split: str
    agents: list[AgentResults]
    episodes: list[Episode]

    @classmethod
    def of(cls, split: str, agents: list[AgentResults], episodes: Sequence[Episode]) -> "Comparison":
        run = [episode for episode in episodes if any(episode.instr_id in agent.traces for agent in agents)]
        return cls(split, agents, run)


class Federation(NamedTuple):
    """A federated run, and how its models do in its clients' houses."""

    run: AgentResults
    personal_houses: list[str]  # those whose own model serves there
    # Any own models and then the global one, or None if there are no episodes to validate on.
    in_houses: Comparison | None
    training: list[Episode]  # the clients' episodes, which a deployed federation's server need not have

    @property
    def visits(self) -> dict[str, list[dict[str, Any]]]:
        """Each client's entries in the log, one for every round that it took part in."""
        listed = self.run.config.federated.clients if self.run.config else []
        episodes = [*self.training, *(self.in_houses.episodes if self.in_houses else [])]
        visits: dict[str, list[dict[str, Any]]] = {scan: [] for scan in listed or (e.scan for e in episodes)}
        for row in self.run.logged("round"):
            for client in row["clients"]:
                if "house" in client:
                    visits.setdefault(client["house"], []).append(client)
        return dict(sorted(visits.items()))


def score_traces(traces: Sequence[EpisodeTrace], data: DataFolder, options: MetricOptions) -> dict[str, Scores]:
    """Returns each trace's scores by its episode's id, or nothing if the episodes have no goals."""
    episodes = [trace.episode for trace in traces]
    if not has_goals(episodes):
        return {}
    predictions = Predictions(
        {trace.episode.instr_id: trace.trajectory for trace in traces},
        {trace.episode.instr_id: trace.predicted_object for trace in traces},
    )
    return score_predictions(data, episodes, predictions, options)
