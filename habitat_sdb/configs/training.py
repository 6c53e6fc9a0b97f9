"""The settings of the optimiser, the objectives and the trainers other than the federated one."""

from dataclasses import dataclass, field

from habitat_sdb.common.plugins import LOSS_TERMS
from habitat_sdb.configs.section import Section, one_of, within


@dataclass
class TrainConfig(Section):
    prefix = "train."
    machine_keys = ("wandb", "video")
    resume_keys = ("iterations", "runner", "precision", "log_every", "validate_every")
    evaluation_keys = ("precision",)

    runner: str = one_of("batched", "habitat")
    init: str | None = None
    objective: str = one_of("dagger", "actor_critic")
    optimiser: str = one_of("adamw", "rmsprop")
    precision: str = one_of("auto", "float32", "bf16")
    iterations: int = within(200_000, 1)
    batch_size: int = within(8, 1)
    lr: float = within(1e-5, 0)
    schedule: str = one_of("constant", "linear", "cosine")
    warmup: int = within(0, 0)
    weight_decay: float = within(0.01, 0)
    beta2: float = within(0.999, 0, 0.999999)
    max_grad_norm: float = within(40.0, 1e-6)
    teacher_weight: float = within(0.2, 0)  # DUET's ml_weight
    sample_weight: float = within(1.0, 0)
    expert: str = one_of("spl", "ndtw")
    discount: float = within(0.9, 0, 1)
    entropy_weight: float = within(0.01, 0)
    loss_terms: dict[str, float] = field(default_factory=dict)
    houses_at_once: int | None = within(None, 1)
    best_by: str = one_of("spl", "sr", "ndtw", "sdtw", "cls", "rgs", "rgspl")
    validate_every: int = within(1000, 1)
    log_every: int = within(100, 1)
    video: bool = True
    wandb: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.teacher_weight or self.sample_weight):
            self.refuse("sample_weight", "above 0 when train.teacher_weight is 0")
        LOSS_TERMS.check("train.loss_terms", self.loss_terms)


@dataclass
class PretrainConfig(Section):
    prefix = "pretrain."
    tasks: list[str] = field(default_factory=lambda: ["mlm", "mrc", "sap", "og"])
    view_classes: int = within(0, 0)
    object_classes: int = within(0, 0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (set(self.tasks) <= {"mlm", "mrc", "sap", "cfp", "og"} and set(self.tasks) - {"og"}):
            self.refuse("tasks", "at least one of mlm, mrc, sap and cfp, and perhaps og")


@dataclass
class ReasoningConfig(Section):
    prefix = "reasoning."
    file_keys = ("train", "validation")

    train: str | None = None
    validation: str | None = None


@dataclass
class SpeakerConfig(Section):
    prefix = "speaker."
    width: int = within(512, 2, multiple_of=2)
    word_width: int = within(256, 1)
    angle_width: int = within(128, 4, multiple_of=4)
    dropout: float = within(0.6, 0, 0.99)
    feature_dropout: float = within(0.3, 0, 0.99)
    max_tokens: int = within(120, 1, 512)


@dataclass
class BackTranslationConfig(Section):
    prefix = "back_translation."
    speaker: str | None = None
    dropout: float = within(0.4, 0, 0.99)
    teacher_weight: float = within(0.6, 1e-6)
