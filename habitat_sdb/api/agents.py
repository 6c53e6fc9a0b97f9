"""`habitat_sdb.evaluate` for a user's own agent. Importing this module imports Habitat."""

from habitat_sdb.agents import evaluation
from habitat_sdb.agents.loading import AgentSource
from habitat_sdb.agents.settings import refuse_unread
from habitat_sdb.api.results import Result, Video, episode_rows
from habitat_sdb.api.settings import DataFolders, config_of
from habitat_sdb.common.files import PathLike
from habitat_sdb.configs.loading import Overrides, parse_overrides


def evaluate_agent(
    agent: AgentSource,
    experiment: PathLike,
    overrides: Overrides = (),
    *,
    out: PathLike,
    split: str | None = None,
    jobs: int = 1,
    videos: int = 0,
    data: DataFolders = None,
) -> Result:
    """Runs a habitat.Agent on an experiment's benchmark, `jobs` episodes at a time. With the same `out` it resumes.

    `agent` is an agent, a class or function that makes one, or the MODULE:NAME of either.
    """
    config = config_of(experiment, overrides, data)
    refuse_unread(config, parse_overrides(overrides))
    result = evaluation.evaluate_agent(agent, config, out, split, jobs)
    rows = episode_rows(result.episodes, result.paths, result.episode_scores, result.data)
    for row in rows:
        record = result.records[row["instr_id"]]
        row["thoughts"] = [decision.thought for decision in record.decisions]
        row["cut_off"] = record.cut_off
        row["error"] = record.error
    films = []
    if videos:
        from habitat_sdb.agents.videos import film

        films = list(map(Video, film(result, videos)))
    return Result(
        result.split, result.scores, result.predictions, rows, result.by_house, films, result.notes, result.details
    )
