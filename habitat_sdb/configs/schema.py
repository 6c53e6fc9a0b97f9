"""The settings, with their types, defaults and ranges. docs/configuration.md explains them."""

import re
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, NamedTuple

from omegaconf import MISSING

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.plugins import AGGREGATORS, CUES, LOSS_TERMS
from habitat_sdb.configs.datasets import DATASETS, WITH_OBJECTS, layout_of
from habitat_sdb.configs.policies import DuetConfig, GoatConfig, NavGptConfig, PolicyConfig
from habitat_sdb.configs.section import Section, one_of, within

FEATURE_SUFFIXES = (".tsv", ".hdf5", ".h5")


@dataclass
class DataConfig(Section):
    prefix = "data."
    roots: list[str] = field(default_factory=list)
    connectivity: str | None = None
    annotations: str | None = None
    scenes: str | None = None
    skyboxes: str | None = None
    features: str | None = None
    labels: str | None = None
    boxes: str | None = None


@dataclass
class BenchmarkConfig(Section):
    prefix = "benchmark."
    name: str = one_of(*DATASETS)
    train_split: str = "train"
    validation_splits: list[str] = field(default_factory=lambda: ["val_seen", "val_unseen"])
    augmented: str | None = None
    languages: list[str] = field(default_factory=list)
    shuffle_instructions: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not set(self.languages) <= {"en", "hi", "te", "en-IN", "en-US", "hi-IN", "te-IN"}:
            self.refuse("languages", "drawn from en, hi and te, or en-IN, en-US, hi-IN and te-IN")


@dataclass
class VisionConfig(Section):
    prefix = "vision."
    houses: str = one_of("matterport3d", "hm3d", "stand_ins", "demo")
    source: str = "mesh"
    renderer: str = one_of("builtin", "habitat_sim")
    width: int | None = within(None, 8, 2048)
    height: int | None = within(None, 8, 2048)
    vfov_deg: float = within(60.0, 30, 120)
    encoder: str = "vit_base_patch16_224.augreg2_in21k_ft_in1k"
    crop: float | None = within(None, 0.1, 1)
    projected: bool = False
    objects: str | None = None
    object_names: str | None = None
    pixels: bool = False
    checksum: str | None = None
    compile: bool | None = None
    tune: int = within(0, -1)
    tune_lr: float = within(1e-5, 0)
    augment: bool = False
    jitter_m: float = within(0.1, 0, 0.5)
    jitter_deg: float = within(3.0, 0, 30)
    lighting: float = within(0.3, 0, 1)
    colour: float = within(0.15, 0, 1)
    blank: bool = False
    scene_memory_gb: float | None = within(None, 0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.stored or self.source in ("auto", "mesh", "skybox")):
            self.refuse("source", "auto, mesh, skybox, or a .tsv or .hdf5 file")
        if self.objects and not (self.stored_objects or self.objects in WITH_OBJECTS):
            self.refuse("objects", "reverie, soon or an .hdf5 file")
        if self.stored and (self.augment or self.gives_pixels):
            raise UserError("Stored features hold no pixels to augment or encode. Use vision.source=mesh or skybox.")
        if self.tune and self.encoder == "colours":
            raise UserError("vision.encoder=colours has no weights for vision.tune to train. Name a timm model.")

    @property
    def gives_pixels(self) -> bool:
        """Whether the policy holds the image encoder."""
        return self.pixels or bool(self.tune)

    @property
    def stored(self) -> bool:
        return self.source.lower().endswith(FEATURE_SUFFIXES)

    @property
    def stored_objects(self) -> bool:
        return str(self.objects).lower().endswith(FEATURE_SUFFIXES[1:])

    @property
    def camera(self) -> tuple[int, int, float]:
        """Photographs default to the published camera, and meshes to the size that most encoders take."""
        width, height = (224, 224) if self.source == "mesh" else (640, 480)
        return self.width or width, self.height or height, self.vfov_deg

    @property
    def centre_crop(self) -> float | None:
        """A square view is encoded whole."""
        return None if self.camera[0] == self.camera[1] else self.crop

    @property
    def identity(self) -> dict[str, Any]:
        """The settings that decide what a policy sees. A file or folder counts by its name, so that it may move."""
        identity: dict[str, Any] = {"houses": self.houses, "source": PurePath(self.source).name}
        identity["objects"] = self.objects and PurePath(self.objects).name
        if self.source == "mesh":
            identity["renderer"] = self.renderer
        if not self.stored:
            identity |= dict(zip(("width", "height", "vfov_deg"), self.camera, strict=True))
            identity |= {"encoder": PurePath(self.encoder).name, "crop": self.centre_crop, "projected": self.projected}
        return identity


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


@dataclass
class FederatedConfig(Section):
    prefix = "federated."
    method: str = one_of("pfednavi", "pfednavi_all_layers", "fedvln", "fedvln_finetune", "alone")
    clients: list[str] = field(default_factory=list)
    rounds: int = within(365, 1)
    participation: float = within(0.2, 1e-6, 1)
    local_epochs: float = within(5.0, 1e-6)
    finetune_epochs: float = within(5.0, 1e-6)
    server_lr: float = within(1.0, 0)
    alpha_lr: float = within(0.1, 0)
    alpha_steps: int = within(2, 0)
    alpha_threshold: float = within(0.6, 0)
    w_init: float = within(0.5, 0, 1)
    w_optimiser: str = one_of("adam", "sgd")
    w_lr: float = within(0.1, 0)
    w_steps: int = within(1, 0)
    w_max_steps: int = within(50, 0)
    target_loss: float = within(3.0, 0)
    validate_every: int = within(1, 1)
    checkpoint_every: int = within(5, 1)
    memory_gb: float = within(4.0, 0)
    aggregator: str = "mean"
    wait_s: float = within(120.0, 0)
    timeout_s: float = within(3600.0, 1)
    max_examples: int = within(100_000, 1)

    def __post_init__(self) -> None:
        super().__post_init__()
        AGGREGATORS.check("federated.aggregator", [self.aggregator])


@dataclass
class PrivacyConfig(Section):
    prefix = "privacy."
    mode: str = one_of("none", "central", "local")
    clip: float = within(1.0, 1e-9)
    noise: float = within(1.0, 1e-6)
    delta: float = within(1e-5, 1e-30, 0.5)
    max_epsilon: float | None = within(None, 0)


@dataclass
class SdbConfig(Section):
    prefix = "sdb."
    hypotheses: int = within(3, 0, 64)
    rank: int = within(32, 1)
    heads: int | None = within(None, 1)
    feedforward_ratio: int = within(4, 1)
    expansion: str = one_of("shift", "noise")
    noise_std: float = within(0.1, 0)
    shift_base: str = one_of("normalised", "raw")
    selection: str = one_of("stable", "random")
    cues: list[str] = field(default_factory=lambda: ["alignment", "confidence", "stability"])
    confidence_grad: bool = False
    execution: str = one_of("hard", "soft")
    rho: float = within(0.5, 0, 1)
    confident: float | None = within(None, 0, 1)
    regularise: bool = True
    agreement_weight: float = within(0.01, 0)
    smoothness_weight: float = within(0.01, 0)
    diversity_weight: float = within(0.5, 0)
    loss_scale_lr: float = within(1e-5, 0)

    def __post_init__(self) -> None:
        super().__post_init__()
        CUES.check("sdb.cues", self.cues)


@dataclass
class TrainConfig(Section):
    prefix = "train."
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
    teacher_weight: float = within(0.2, 0)
    sample_weight: float = within(1.0, 0)
    expert: str = one_of("spl", "ndtw")
    discount: float = within(0.9, 0, 1)
    entropy_weight: float = within(0.01, 0)
    loss_terms: dict[str, float] = field(default_factory=dict)
    houses_at_once: int | None = within(None, 1)
    best_by: str = one_of("spl", "sr", "ndtw", "sdtw", "cls", "rgs", "rgspl")
    validate_every: int = within(1000, 1)
    log_every: int = within(100, 1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.teacher_weight or self.sample_weight):
            self.refuse("sample_weight", "above 0 when train.teacher_weight is 0")
        LOSS_TERMS.check("train.loss_terms", self.loss_terms)


@dataclass
class EvalConfig(Section):
    prefix = "eval."
    batch_size: int = within(64, 1)
    episodes: int | None = within(None, 1)
    other_pictures: bool = False
    thoughts: bool = False
    boilerplate: list[str] = field(default_factory=lambda: ["Thought:"])


class MetricOptions(NamedTuple):
    """Faults of the reference scorers, which `protocol=paper` restores."""

    spl_by_described_path: bool = False  # DUET's
    count_turns: bool = False  # FedVLN's nDTW on R2R charges for every turn on the spot
    soon_as_published: bool = False  # its OSR mixes two goals, and outlines may not cross north


@dataclass
class Config(Section):
    seed: int = within(0, 0, 2**31 - 1)
    device: str = "auto"
    compile: bool | None = None
    protocol: str = one_of("corrected", "paper")
    trainer: str = one_of("central", "federated", "speaker", "pretrain", "reasoning")
    plugins: list[str] = field(default_factory=list)
    data: DataConfig = field(default_factory=DataConfig)
    benchmark: BenchmarkConfig = field(default_factory=BenchmarkConfig)
    vision: VisionConfig = field(default_factory=VisionConfig)
    policy: PolicyConfig = MISSING
    sdb: SdbConfig = field(default_factory=SdbConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    federated: FederatedConfig = field(default_factory=FederatedConfig)
    pretrain: PretrainConfig = field(default_factory=PretrainConfig)
    privacy: PrivacyConfig = field(default_factory=PrivacyConfig)
    reasoning: ReasoningConfig = field(default_factory=ReasoningConfig)
    speaker: SpeakerConfig = field(default_factory=SpeakerConfig)
    back_translation: BackTranslationConfig = field(default_factory=BackTranslationConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    # Merged over habitat-lab's own `habitat` node wherever stock environments are built.
    habitat: dict[str, Any] = field(default_factory=dict)
    # Filled in by training: a digest of each split's episodes and pictures, and of the weights that it starts from.
    inputs: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device):
            self.refuse("device", "auto, cpu, cuda or cuda:N")
        if self.back_translation.speaker and self.trainer != "central":
            raise UserError("back_translation.speaker works only with trainer=central.")
        if self.vision.tune and (self.back_translation.speaker or self.trainer == "speaker"):
            raise UserError("A speaker needs a frozen encoder. Set vision.tune=0.")
        if self.trainer == "federated" and not self.train.teacher_weight:
            raise UserError("train.teacher_weight must be above 0 in a federation, whose log follows that loss.")
        if derived := {"seed", "dataset", "simulator"} & set(self.habitat):
            raise UserError(f"habitat.{min(derived)} follows from seed, benchmark, data and vision. Set those.")
        if self.benchmark.name.startswith("demo") != (self.vision.houses == "demo"):
            raise UserError("benchmark.name=demo and vision.houses=demo only work together.")
        if self.benchmark.augmented and self.trainer == "federated":
            raise UserError("benchmark.augmented does not work with trainer=federated.")
        self._check_policy()
        if self.privacy.mode != "none" and (self.trainer != "federated" or self.federated.aggregator != "mean"):
            raise UserError("privacy.mode needs trainer=federated and federated.aggregator=mean.")
        if self.privacy.mode != "none" and self.protocol == "paper":
            raise UserError("protocol=paper passes one optimiser through all clients, which breaks privacy.mode.")
        if (layout := layout_of(self.benchmark.name)) in WITH_OBJECTS:
            self.vision.objects = self.vision.objects or layout
        elif self.train.best_by.startswith("rgs"):
            raise UserError(f"train.best_by={self.train.best_by} needs a benchmark with objects.")
        if self.vision.objects == "reverie" and layout == "soon":
            raise UserError("SOON's objects come from a detector. Use vision.objects=soon, or its stored file.")

    def _check_policy(self) -> None:
        policy = self.policy
        vision = self.vision
        vision.pixels = policy.wants_pixels
        if vision.pixels and (vision.tune or vision.stored or self.back_translation.speaker):
            raise UserError(
                f"This policy={policy.name} encodes live pixels itself: no stored features, tune or speaker."
            )
        both_branches = isinstance(policy, DuetConfig) and policy.fusion in ("dynamic", "avg")
        if self.trainer == "pretrain" and (vision.tune or not both_branches):
            raise UserError("trainer=pretrain needs policy=duet or goat with both branches, and vision.tune=0.")
        if "cfp" in self.pretrain.tasks and not isinstance(policy, GoatConfig):
            raise UserError("The pretraining task cfp needs policy=goat.")
        if isinstance(policy, GoatConfig) and policy.adjust and vision.tune:
            raise UserError("GOAT's dictionaries need a frozen encoder. Set vision.tune=0 or policy.adjust=false.")
        if self.trainer == "reasoning" and not isinstance(policy, NavGptConfig):
            raise UserError("trainer=reasoning needs policy=navgpt2.")
        if isinstance(policy, NavGptConfig) and vision.tune:
            raise UserError("NavGPT-2's vision and language models are frozen. Set vision.tune=0.")

    @property
    def runner(self) -> str:
        """For evaluating and filming. Only stock environments heed the `habitat` settings."""
        return "habitat" if self.habitat else "batched"

    @property
    def metric_options(self) -> MetricOptions:
        if self.protocol != "paper":
            return MetricOptions()
        name = self.policy.name
        return MetricOptions(
            isinstance(self.policy, DuetConfig | NavGptConfig), name == "envdrop" and self.benchmark.name == "r2r", True
        )
