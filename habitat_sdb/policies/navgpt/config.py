"""NavGPT-2's settings."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from typing_extensions import Self

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.files import read_text
from habitat_sdb.configs.policies import PolicyConfig, register_policy
from habitat_sdb.configs.schema import Config
from habitat_sdb.configs.section import one_of, within
from habitat_sdb.configs.trainers import TRAINERS, Trainer
from habitat_sdb.policies.duet.config import MapPolicyConfig


@dataclass
class NavGptConfig(MapPolicyConfig):
    """The settings of `policy=navgpt2`."""

    machine_keys = ("cache_gb",)
    resume_keys = ("qformer",)
    evaluation_keys = (
        *PolicyConfig.evaluation_keys,
        "thought_source",
        "beams",
        "max_thought_tokens",
        "repetition_penalty",
    )
    file_keys = ("qformer",)
    folder_keys = (*PolicyConfig.folder_keys, "blip", "language_model")
    trainers = TRAINERS | {
        "reasoning": Trainer(
            task="habitat_sdb.policies.navgpt.training:ReasoningTask",
            network="habitat_sdb.policies.navgpt.policy:reasoning_network",
        )
    }
    checkpoint_adapter = "habitat_sdb.policies.navgpt.checkpoint_adapter:NavGptAdapter"
    keeps_end_token = True

    name: str = "navgpt2"
    tokenizer: str = "google/flan-t5-xl"
    max_tokens: int = within(300, 2, 512)
    blip: str | None = "Salesforce/instructblip-flan-t5-xl"
    qformer: str | None = None
    # Without `blip`, a fresh Q-Former of these sizes reads the features of vision.encoder.
    queries: int = within(32, 1, 256)
    qformer_width: int = within(768, 1)
    qformer_layers: int = within(12, 1)
    language_model: str | None = None
    language_width: int = within(64, 2, multiple_of=2)
    prompt: str = "Follow this route through a house: {instruction} From here you can reach {candidate} Which way now?"
    candidate: str = "way {number}, {heading} degrees, {direction}"
    wrap_headings: bool = True
    cache_gb: float = within(8.0, 0)
    thought_source: str = one_of("context", "plain")
    beams: int = within(5, 1, 64)
    max_thought_tokens: int = within(256, 1, 1024)
    repetition_penalty: float = within(1.5, 1)

    @property
    def wants_pixels(self) -> bool:
        return self.blip is not None

    @property
    def reads_patch_tokens(self) -> bool:
        return self.wants_pixels

    @property
    def pretrained_models(self) -> list[str]:
        model = self.blip or self.language_model
        return [model] if model else []

    def validate(self, config: Config) -> None:
        if config.vision.tune:
            raise UserError("NavGPT-2's vision and language models are frozen. Set vision.tune=0.")

    def with_files_read(self) -> Self:
        return self.with_changes({"prompt": read_template(self.prompt)})

    def following_release(self, released: Mapping[str, Any]) -> Self:
        return self.with_changes({"candidate": released.get("candidate", ""), "wrap_headings": False})


def read_template(setting: str) -> str:
    """Returns the setting itself or, if it names a .py file, that file's NavGPT_PROMPT. The file is never run."""
    if not setting.endswith(".py"):
        return setting
    try:
        statements = ast.parse(read_text(Path(setting).expanduser())).body
        values = [
            s.value for s in statements if isinstance(s, ast.Assign) and ast.unparse(s.targets[0]) == "NavGPT_PROMPT"
        ]
        return str(ast.literal_eval(values[-1]))
    except (SyntaxError, ValueError, IndexError) as error:
        raise UserError(f"{setting} does not set NavGPT_PROMPT to a plain string.") from error


register_policy(NavGptConfig, "habitat_sdb.policies.navgpt.policy:NavGpt")
