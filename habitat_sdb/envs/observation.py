"""All that an agent may know at a step. Shapes: B episodes, C candidates, V views (36), D features."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from habitat_sdb.common.shapes import is_static
from habitat_sdb.common.transfer import upload

NO_VIEWPOINT = -1
# Sensors of a benchmark with objects: (B, O, D), and (B, O, 4) of heading, elevation, height and width.
# With vision.object_names, a box ends in a fifth number: its category.
OBJECT_FEATURES = "object_features"
OBJECT_BOXES = "object_boxes"


class Observation(NamedTuple):
    """Positions are Z-up metres in float64. A viewpoint is only a name, by which a place is recognised."""

    viewpoint_B: Tensor
    position_B3: Tensor
    view_B: Tensor  # which of the 36 views the agent faces
    candidate_viewpoint_BC: Tensor  # NO_VIEWPOINT in the padding
    candidate_view_BC: Tensor
    candidate_position_BC3: Tensor
    candidate_direction_BC2: Tensor  # heading and elevation in the world's frame
    features_BVD: Tensor  # or (B, V, H, W, 3) pixels, for a policy with an encoder of its own
    sensors: dict[str, Tensor]  # objects, and users' own Habitat sensors, by uuid

    @property
    def candidate_mask_BC(self) -> Tensor:
        return self.candidate_viewpoint_BC != NO_VIEWPOINT

    @property
    def object_mask_BO(self) -> Tensor:
        return self.sensors[OBJECT_BOXES][..., 2] > 0

    def trimmed(self) -> "Observation":
        """Returns a copy without the candidate columns that are padding in every episode."""
        if is_static():
            return self
        width = max(int(self.candidate_mask_BC.any(0).sum()), 1)
        kept: dict[str, Any] = {
            name: getattr(self, name)[:, :width] for name in self._fields if name.startswith("candidate_")
        }
        return self._replace(**kept)


# In Habitat each field is a sensor, whose uuid is the field's name without its shape.
SENSOR_UUIDS = tuple(name.rpartition("_")[0] for name in Observation._fields[:-1])
TEXT_UUIDS = ("instruction", "house", "pictures")
# These need the encoder or a feature file.
FEATURE_UUIDS = ("features", "pictures", OBJECT_FEATURES, OBJECT_BOXES)


def stack_readings(readings: Sequence[Mapping[str, Any]], device: torch.device) -> Observation:
    """Returns one batch from the observations of several Habitat environments."""
    stacked = {
        uuid: _stack([reading[uuid] for reading in readings], device)
        for uuid, value in readings[0].items()
        if uuid not in TEXT_UUIDS and isinstance(value, np.ndarray | Tensor | int | float)
    }
    return Observation._make([*(stacked.pop(uuid) for uuid in SENSOR_UUIDS), stacked]).trimmed()


def _stack(values: list[Any], device: torch.device) -> Tensor:
    stacked = torch.stack([torch.as_tensor(value) for value in values])
    return upload(stacked, device) if stacked.is_cpu else stacked.to(device)


def read_text(sensed: np.ndarray | Mapping[str, Any]) -> str:
    """Returns the text of an observation that is zero-padded UTF-8, or of Habitat's own InstructionSensor."""
    if isinstance(sensed, Mapping):
        return sensed["text"]
    return sensed.tobytes().rstrip(b"\0").decode()


def write_text(text: str, length: int) -> np.ndarray:
    """Returns a text as an observation: its UTF-8, padded with zeros to this length."""
    return np.frombuffer(text.encode().ljust(length, b"\0"), np.uint8).copy()


def action_toward(reading: Mapping[str, Any], viewpoint: int) -> int:
    """Returns Habitat's action for a hop to a neighbour. 0 is stop, and 1 + i is candidate i."""
    return 1 + reading["candidate_viewpoint"].tolist().index(viewpoint)


def action_to_stop(reading: Mapping[str, Any], named_object: int) -> int:
    """Returns the action that stops. Those after the candidates' each also name one of the objects here."""
    return 0 if named_object < 0 else 1 + len(reading["candidate_viewpoint"]) + named_object
