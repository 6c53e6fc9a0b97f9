"""NavGPT-2's first stage: the Q-Former learns to make the frozen language model reason about a step."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple, cast

import msgspec
import numpy as np
import torch
from torch import Tensor

from habitat_sdb.common import distributed
from habitat_sdb.common.disk_cache import content_digest
from habitat_sdb.common.errors import UserError
from habitat_sdb.common.files import read_records
from habitat_sdb.common.timing import stopwatch
from habitat_sdb.data.angles import VIEW_HEADINGS, VIEWS, wrap
from habitat_sdb.data.episodes import Episode, spread_sample
from habitat_sdb.data.houses import House
from habitat_sdb.data.predictions import views_along
from habitat_sdb.envs.batched_env import BatchedEnv
from habitat_sdb.envs.metrics import Scores
from habitat_sdb.policies.model import Model
from habitat_sdb.policies.navgpt.language import PromptInput
from habitat_sdb.policies.navgpt.policy import NavGpt
from habitat_sdb.policies.navgpt.prompt import direction_word
from habitat_sdb.trainers.objectives import Loss, Objective
from habitat_sdb.trainers.setup import Setup
from habitat_sdb.trainers.task import TrainingTask


class _Candidate(msgspec.Struct):
    viewID: Annotated[int, msgspec.Meta(ge=0, lt=VIEWS)]
    heading: Annotated[float, msgspec.Meta(ge=-720, le=720)]


class _Record(msgspec.Struct):
    """One record of NavGPT-Instruct."""

    scan: str
    viewpoint: str
    instruction: str
    candidate: Annotated[dict[str, _Candidate], msgspec.Meta(min_length=1, max_length=VIEWS)]
    llm_thought: str


class ReasoningExample(NamedTuple):
    """A step's candidates, and the thought that the language model should produce for them."""

    viewpoint: int
    views: list[int]
    headings_deg: list[float]
    thought: str


class ReasoningTask(TrainingTask):
    """Trains on NavGPT-Instruct's thoughts or, without that file, on a plain statement of one step of each path."""

    metric = "token_accuracy"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._examples = dict[str, ReasoningExample]()
        files = self.config.reasoning
        if files.train:
            self.training = [self.read(files.train)]
            self.validation = {}
        if files.validation:
            self.validation = {"validation": spread_sample(self.read(files.validation), self.config.eval.episodes)}
        digests = {
            f"reasoning.{key}": content_digest([self.env.assets.data.beside_annotations("r2r", name)])
            for key, name in vars(files).items()
            if name
        }
        self.config = self.config.with_changes({"inputs": self.config.inputs | digests})

    def objective(self) -> Objective:
        return self._language_model_loss

    def read(self, name: str) -> list[Episode]:
        """Reads a NavGPT-Instruct file. It returns an episode for each record, and keeps that record's example."""
        path = self.env.assets.data.beside_annotations("r2r", name)
        episodes = []
        for number, record in enumerate(read_records(path, _Record), 1):
            house = self.env.graphs.house_named.get(record.scan)
            if house is None or record.viewpoint not in house.index:
                raise UserError(f"{path}: record {number} is at no viewpoint of the benchmark's houses.")
            here = house.index[record.viewpoint]
            seen = record.candidate.values()
            episodes.append(Episode(f"{name} {number}", house.scan, " ".join(record.instruction.split()), 0, (here,)))
            example = ReasoningExample(here, [c.viewID for c in seen], [c.heading for c in seen], record.llm_thought)
            self._examples[episodes[-1].instr_id] = example
        if not episodes:
            raise UserError(f"{path} holds no records.")
        return episodes

    def _language_model_loss(self, model: Model, env: BatchedEnv, episodes: Sequence[Episode], seed_B: Tensor) -> Loss:
        loss_T, _ = self._token_losses(model, episodes, seed_B.tolist())
        return Loss(distributed.mean(loss_T), {}, len(episodes))

    @torch.no_grad()
    def validate(self, model: Model, split: str) -> Scores:
        episodes = self.validation[split]
        model.policy.eval()
        size = model.config.train.batch_size
        numbers = range(len(episodes))
        own = distributed.shard(numbers[::size])
        parts = [
            torch.stack(self._token_losses(model, episodes[i : i + size], numbers[i : i + size])).cpu() for i in own
        ]
        gathered = [part for of_rank in distributed.all_gather_object(parts) for part in of_rank]
        loss, accuracy = torch.cat(gathered, 1).mean(1).tolist()
        return {"token_loss": loss, "token_accuracy": accuracy}

    def _token_losses(self, model: Model, episodes: Sequence[Episode], draws: Sequence[int]) -> tuple[Tensor, Tensor]:
        env = self.env
        houses = self.env.graphs.house_named
        pairs = zip(episodes, draws, strict=True)
        examples = [self._examples.get(e.instr_id) or _from_path(houses[e.scan], e, draw) for e, draw in pairs]
        paired = list(zip(episodes, examples, strict=True))
        standing = [msgspec.structs.replace(e, path=(example.viewpoint,)) for e, example in paired]
        views = env.observe(env.reset(standing, torch.tensor(draws), model.policy.training)).features_BVD
        prompt_inputs = [
            PromptInput(e.instruction, example.headings_deg, own[example.views])
            for (e, example), own in zip(paired, views, strict=True)
        ]
        with stopwatch.section("policy"):
            loss_T, right_T = cast(NavGpt, model.policy).language.thought_loss(
                prompt_inputs, [example.thought for example in examples]
            )
        return loss_T, right_T.float()


def _from_path(house: House, episode: Episode, draw: int) -> ReasoningExample:
    """Returns an example that states the teacher's action at one step of the episode's path."""
    step = draw % len(episode.path)
    edges = house.edges
    own_E = edges.source_E == episode.path[step]
    facing = VIEW_HEADINGS[views_along(house, episode, episode.path)[step]]
    headings_deg = np.degrees(wrap(edges.heading_E[own_E] - facing)).tolist()
    thought = "Stop here."
    if step + 1 < len(episode.path):
        number = edges.target_E[own_E].tolist().index(episode.path[step + 1])
        thought = f"Go to the {direction_word(headings_deg[number])}, by way {number}."
    return ReasoningExample(episode.path[step], edges.view_E[own_E].tolist(), headings_deg, thought)
