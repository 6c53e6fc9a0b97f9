"""A checkpoint as a habitat.Agent."""

import json
from collections import deque
from collections.abc import Mapping
from typing import Any

import habitat
import torch

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.files import PathLike
from habitat_sdb.common.outputs import tag_of
from habitat_sdb.common.randomness import seeds_from_texts
from habitat_sdb.common.tensors import resolve_device
from habitat_sdb.common.transfer import upload
from habitat_sdb.configs.loading import Overrides, parse_overrides, to_settings
from habitat_sdb.envs.observation import (
    FEATURE_UUIDS,
    OBJECT_BOXES,
    action_to_stop,
    action_toward,
    read_text,
    stack_readings,
)
from habitat_sdb.policies.model import Model
from habitat_sdb.policies.runtime import navigator
from habitat_sdb.policies.runtime.decisions import Decision, decisions_of
from habitat_sdb.policies.runtime.navigator import AgentState, Tokens
from habitat_sdb.runs.changes import check_same_pictures
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.runs.tensor_files import tensors_digest


class CheckpointAgent(habitat.Agent):
    """Habitat's action is one hop, so a policy's longer routes are walked over several calls of `act`."""

    def __init__(self, model: Model, weights_digest: str | None = None) -> None:
        self._weights = weights_digest
        self.model = model
        self._device = resolve_device(model.config.device)
        self.reset()

    @classmethod
    def load(cls, run: PathLike, checkpoint: str = "best", overrides: Overrides = ()) -> "CheckpointAgent":
        """Opens a run's checkpoint. `overrides` may hold whatever `eval` may change."""
        opened, config = RunFolder.to_evaluate(run).open(checkpoint, parse_overrides(overrides))
        return cls(opened.model(config, resolve_device(config.device)), opened.weights_digest)

    @property
    def settings(self) -> dict[str, str]:
        """These digests tell this agent's results from those of another checkpoint."""
        config = self.model.config
        deciding = {key: value for key, value in to_settings(config).items() if key not in config.machine_keys}
        return {"weights": self._weights or tensors_digest(self.model.policy.state_dict()), "config": tag_of(deciding)}

    def reset(self) -> None:
        self._state: AgentState | None = None
        self._route: deque[int] = deque()
        self._ending = False
        self.decisions: list[Decision] = []

    def act(self, observations: Mapping[str, Any]) -> int:
        if not (self._route or self._ending):
            with torch.no_grad(), self.model.autocast(self._device):
                self._decide(observations)
        if self._route:
            return action_toward(observations, self._route.popleft())
        return action_to_stop(observations, self._named_object)

    def _decide(self, observations: Mapping[str, Any]) -> None:
        # An environment without the feature sensors makes these only when they are asked for.
        encoded = {uuid: observations.get(uuid) for uuid in FEATURE_UUIDS}
        observations = {**observations, **{uuid: value for uuid, value in encoded.items() if value is not None}}
        config = self.model.config
        max_steps = config.policy.max_steps
        policy = navigator.navigating_policy(self.model)
        if self._state is None:
            features = observations["features"]
            if (features.ndim > 2) != config.vision.gives_pixels:
                raise UserError(
                    "The environment gives pixels for features, or the reverse. Use the run's habitat.yaml."
                )
            if not config.vision.gives_pixels:
                self.model.check_width(features.shape[-1])
            if "pictures" in observations and not config.eval.other_pictures:
                check_same_pictures(config.vision, json.loads(read_text(observations["pictures"])))
            self.model.enter(read_text(observations["house"]))
            texts = [read_text(observations["instruction"])]
            tokens = Tokens(*self.model.tokenizer(texts, self._device))
            seed_B = upload(seeds_from_texts(texts, config.seed), self._device)
            object_steps = max_steps if OBJECT_BOXES in observations else 0
            self._instruction, self._state = navigator.begin(policy, tokens, seed_B, object_steps)
        observation = stack_readings([observations], self._device)
        evidence, output, state = navigator.forward(policy, self._instruction, self._state, observation)
        thoughts = navigator.thoughts(policy, self._instruction, evidence, output) if config.eval.thoughts else ()
        self._state, route_BW, ends_B, object_B = navigator.act(
            policy, state, observation.viewpoint_B, evidence, output, output.logits_BA.argmax(1), max_steps
        )
        self.decisions += decisions_of(
            output.logits_BA.softmax(1), evidence.action_viewpoint_BA, output.extras, route_BW, thoughts
        )
        self._route.extend(self.decisions[-1].route)
        self._ending = bool(ends_B)
        self._named_object = int(object_B)
