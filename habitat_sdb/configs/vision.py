"""The settings that decide what a policy sees."""

from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.datasets import WITH_OBJECTS
from habitat_sdb.configs.section import Section, one_of, within

FEATURE_SUFFIXES = (".tsv", ".hdf5", ".h5")


@dataclass
class VisionConfig(Section):
    prefix = "vision."
    machine_keys = ("scene_memory_gb", "compile")
    evaluation_keys = ("blank",)
    file_keys = ("object_names",)
    folder_keys = ("encoder",)

    houses: str = one_of("matterport3d", "hm3d", "gibson", "mixed", "stand_ins", "demo", "added")
    added: list[str] = field(default_factory=list)  # filled in: the houses from `data add-scan` among the others
    source: str = "mesh"
    renderer: str = one_of("builtin", "habitat_sim")
    width: int | None = within(None, 8, 2048)
    height: int | None = within(None, 8, 2048)
    vfov_deg: float = within(60.0, 30, 120)
    encoder: str = "vit_base_patch16_224.orig_in21k_ft_in1k"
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
            self.refuse("source", "auto, mesh, skybox, a .tsv or .hdf5 file, or an .lmdb store")
        if self.objects and not (self.stored_objects or self.objects in WITH_OBJECTS):
            self.refuse("objects", "reverie, soon, an .hdf5 file or ScaleVLN's obj_gtmax_* store")
        if self.stored and (self.augment or (self.gives_pixels and not self.patch_tokens)):
            raise UserError("Stored features hold no pixels to augment or encode. Use vision.source=mesh or skybox.")
        if self.tune and self.encoder == "colours":
            raise UserError("vision.encoder=colours has no weights for vision.tune to train. Name a timm model.")

    @property
    def gives_pixels(self) -> bool:
        """Returns whether the policy is given pixels, since it holds the image encoder."""
        return self.pixels or bool(self.tune)

    @property
    def stored(self) -> bool:
        return self.source.lower().endswith(FEATURE_SUFFIXES) or self.patch_tokens

    @property
    def patch_tokens(self) -> bool:
        """Returns whether the source is an LMDB store of a vision model's tokens, which stand in for pixels."""
        return PurePath(self.source).suffix.lower() == ".lmdb"

    @property
    def objects_in_lmdb(self) -> bool:
        """Returns whether the objects are in ScaleVLN's LMDB store, a folder with no suffix."""
        path = PurePath(str(self.objects))
        return path.name.startswith("obj_gtmax_") and not path.suffix

    @property
    def stored_objects(self) -> bool:
        return str(self.objects).lower().endswith(FEATURE_SUFFIXES[1:]) or self.objects_in_lmdb

    @property
    def camera(self) -> tuple[int, int, float]:
        """Returns the width, height and field of view. Photographs default to the published camera, meshes to 224."""
        width, height = (224, 224) if self.source == "mesh" else (640, 480)
        return self.width or width, self.height or height, self.vfov_deg

    @property
    def centre_crop(self) -> float | None:
        """Returns the fraction of a view that is encoded, or None for all of it, as with any square view."""
        return None if self.camera[0] == self.camera[1] else self.crop

    @property
    def identity(self) -> dict[str, Any]:
        """Returns the settings that decide what a policy sees. A file or folder counts by its name, so it may move."""
        identity: dict[str, Any] = {"houses": self.houses, "source": PurePath(self.source).name}
        identity["objects"] = self.objects and PurePath(self.objects).name
        if self.source == "mesh":
            identity["renderer"] = self.renderer
        if not self.stored:
            identity |= dict(zip(("width", "height", "vfov_deg"), self.camera, strict=True))
            identity |= {"encoder": PurePath(self.encoder).name, "crop": self.centre_crop, "projected": self.projected}
        return identity
