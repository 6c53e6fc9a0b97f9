"""Draws meshes with habitat-sim. Shapes: F frames."""

import math
import os
import subprocess
import sys
import textwrap
import uuid
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any, cast

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from habitat_sdb.common.disk_cache import content_digest
from habitat_sdb.common.errors import UserError
from habitat_sdb.common.habitat_import import load_libraries_privately
from habitat_sdb.common.transfer import upload
from habitat_sdb.data.houses import House
from habitat_sdb.vision.meshes.formats import read_mesh
from habitat_sdb.vision.meshes.gltf_data import DRACO, MESHOPT, read_json
from habitat_sdb.vision.sources.base import Intrinsics
from habitat_sdb.vision.sources.mesh import MeshSource

_REMEDY = "Use vision.renderer=builtin, or see docs/pictures.md."
_PROBE = """import sys, habitat_sim as h
settings, camera = h.SimulatorConfiguration(), h.CameraSensorSpec()
settings.scene_id, settings.gpu_device_id, camera.sensor_type = "NONE", int(sys.argv[1]), h.SensorType.DEPTH
h.Simulator(h.Configuration(settings, [h.agent.AgentConfiguration(sensor_specifications=[camera])])).close()"""
_TRANSFER_PROBE = f"import sys, {__name__} as ours; ours.try_gpu_transfer(int(sys.argv[1]))"
# habitat-sim works out image-based lighting for every house, even with that lighting off, unless its image is
# missing. That takes seconds on software OpenGL, and scans are drawn unlit. This file names one that cannot exist.
_UNLIT = Path(__file__).with_name("unlit.scene_dataset_config.json")
# What habitat-sim then logs as errors, at any log level: that image, and the semantic labels that we do not use.
_HARMLESS_ERRORS = "/dev/null/unlit", "SSD Load Failure"
# Z-up to Habitat's Y-up, and a camera's right, down and forward to OpenGL's right, up and back.
_TO_HABITAT = np.array([[1, 0, 0], [0, 0, 1], [0, -1, 0]])
_TO_OPENGL = np.diag([1, -1, -1])
_UNREADABLE_EXTENSIONS = {DRACO, *MESHOPT, "EXT_texture_webp"}
_BYTES_PER_TRIANGLE = 100
_BYTES_PER_TEXEL = 4 * 4 / 3


@contextmanager
def _without_harmless_errors() -> Iterator[None]:
    """Filters standard error in another process, so that the reason for an abort still gets out."""
    command = ["grep", "--text", "-vF", "\n".join(_HARMLESS_ERRORS)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=2) as grep:
        original = os.dup(2)
        os.dup2(cast(IO[bytes], grep.stdin).fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original, 2)
            os.close(original)


class _Simulator:
    """Holds one scene, with a sensor for each camera that has drawn it."""

    def __init__(self, scene: str, gpu: int) -> None:
        import habitat_sim

        settings = habitat_sim.SimulatorConfiguration()
        settings.scene_id = scene
        settings.scene_dataset_config_file = str(_UNLIT)
        settings.gpu_device_id = gpu
        settings.load_semantic_mesh = False
        # Textures are loaded only if there is a colour camera from the start.
        camera = habitat_sim.CameraSensorSpec()
        camera.uuid = "unused"
        camera.resolution = [1, 1]
        agent = habitat_sim.agent.AgentConfiguration(sensor_specifications=[camera])
        with _without_harmless_errors():
            self._simulator = habitat_sim.Simulator(habitat_sim.Configuration(settings, [agent]))
        self._sensors: dict[tuple, Any] = {}
        weakref.finalize(self, self._simulator.close, False)

    def render(
        self, position_3: np.ndarray, axes_33: np.ndarray, intrinsics: Intrinsics, kind: str, on_gpu: bool
    ) -> Tensor:
        import magnum

        node = self._simulator.get_agent(0).scene_node
        *vector, scalar = Rotation.from_matrix(_TO_HABITAT @ axes_33.T @ _TO_OPENGL).as_quat()
        node.translation = magnum.Vector3(*_TO_HABITAT @ position_3)
        node.rotation = magnum.Quaternion(magnum.Vector3(*vector), scalar)
        sensor = self._sensor(intrinsics, kind, on_gpu)
        sensor.draw_observation()
        frame = sensor.get_observation()
        return frame if on_gpu else torch.from_numpy(np.ascontiguousarray(frame))

    def _sensor(self, intrinsics: Intrinsics, kind: str, on_gpu: bool) -> Any:
        import habitat_sim
        import magnum

        if (intrinsics, kind, on_gpu) not in self._sensors:
            spec = habitat_sim.CameraSensorSpec()
            spec.uuid = uuid.uuid4().hex
            spec.sensor_type = getattr(habitat_sim.SensorType, kind)
            spec.resolution = [intrinsics.height, intrinsics.width]
            spec.near = intrinsics.near_m
            spec.position = magnum.Vector3(0, 0, 0)
            spec.hfov = math.degrees(2 * math.atan(intrinsics.width / 2 / intrinsics.focal))
            spec.gpu2gpu_transfer = on_gpu
            self._simulator.add_sensor(spec)
            self._sensors[intrinsics, kind, on_gpu] = self._simulator.sensors[spec.uuid]
        return self._sensors[intrinsics, kind, on_gpu]


def _failure_of(probe: str, gpu: int) -> str | None:
    """Runs the probe in a process of its own, and returns why it failed, if it did."""
    finished = subprocess.run([sys.executable, "-c", probe, str(gpu)], capture_output=True, text=True)
    return (finished.stderr.strip().splitlines() or ["it aborted"])[-1][:160] if finished.returncode else None


@cache
def open_context(device: torch.device) -> tuple[int, Any]:
    """Returns the GPU that habitat-sim uses, and an empty simulator whose OpenGL context all houses then share.

    habitat-sim ends the process when it gets no context, so another process tries first.
    """
    if not find_spec("habitat_sim"):
        raise UserError(f"habitat-sim is not installed. {_REMEDY}")
    for name in ("MAGNUM_LOG", "HABITAT_SIM_LOG"):
        os.environ.setdefault(name, "quiet")
    if find_spec("triton"):
        # PyTorch's optimisers import it, and that crashes once Mesa has loaded an LLVM of its own.
        load_libraries_privately()
        import_module("triton")
    # -1 asks for any EGL device, such as Mesa's software one.
    for gpu in [device.index] if device.type == "cuda" else [-1, 0]:
        reason = _failure_of(_PROBE, gpu)
        if reason is None:
            return gpu, _Simulator("NONE", gpu)
    raise UserError(f"habitat-sim cannot get an OpenGL context for {device} ({reason}). {_REMEDY}")


class GpuTransfer:
    """Takes frames without a trip through the host, once that has been seen to give the same frames."""

    def __init__(self, device: torch.device, enabled: bool) -> None:
        self.enabled = enabled
        self._device = device
        self._checked_kinds: set[str] = set()

    def frames(self, draw: Callable[[bool], Tensor], kind: str) -> Tensor:
        """Returns the frames on the device. `draw(True)` leaves them there, and `draw(False)` reads them back."""
        if self.enabled:
            try:
                return self._checked(draw, kind)
            except (RuntimeError, ValueError, TypeError, AssertionError) as error:
                self.disable(str(error) or repr(error))
        return upload(draw(False), self._device)

    def disable(self, reason: str) -> None:
        self.enabled = False
        reason = textwrap.shorten(reason, 160)
        print(f"habitat-sim's pictures go through the host, which is slower ({reason}).", file=sys.stderr)

    def _checked(self, draw: Callable[[bool], Tensor], kind: str) -> Tensor:
        frames = draw(True)
        if kind not in self._checked_kinds:
            expected = draw(False)
            if not torch.equal(frames.cpu(), expected):
                raise ValueError("those handed over on the GPU differ")
            # Blank frames would agree even upside down.
            if not torch.equal(expected, expected.flip(1)):
                self._checked_kinds.add(kind)
        return frames


@cache
def gpu_transfer(device: torch.device) -> GpuTransfer:
    """Returns the device's transfer. Another process tries it first, since habitat-sim aborts on any CUDA error."""
    gpu, _ = open_context(device)
    import habitat_sim

    transfer = GpuTransfer(device, device.type == "cuda" and habitat_sim.cuda_enabled)
    reason = _failure_of(_TRANSFER_PROBE, gpu) if transfer.enabled else None
    if reason:
        transfer.disable(reason)
    return transfer


def try_gpu_transfer(gpu: int) -> None:
    open_context(torch.device("cuda", gpu))
    simulator = _Simulator("NONE", gpu)
    for kind in ("COLOR", "DEPTH"):
        simulator.render(np.zeros(3), np.eye(3), Intrinsics(8, 8, 4), kind, on_gpu=True).cpu()


class _LoadedHouse(_Simulator):
    def __init__(self, path: Path, device: torch.device) -> None:
        if path.suffix.lower() != ".glb":
            raise UserError(f"habitat-sim takes only .glb files, not {path.name}. {_REMEDY}")
        # Reading it ourselves names what is wrong with a file, and tells how much memory it will take.
        surfaces = read_mesh(path).surfaces
        with path.open("rb") as file:
            unreadable = _UNREADABLE_EXTENSIONS.intersection(read_json(file).get("extensionsRequired", []))
        if unreadable:
            raise UserError(f"habitat-sim cannot read {path}, which needs {min(unreadable)}. {_REMEDY}")
        texels = sum(map(math.prod, {id(s.texture): s.texture.image.size for s in surfaces}.values()))
        self.bytes = int(_BYTES_PER_TEXEL * texels + _BYTES_PER_TRIANGLE * sum(len(s.uv_T32) for s in surfaces))
        super().__init__(str(path.resolve()), open_context(device)[0])


class HabitatSimRenderer(MeshSource):
    """Loads each house when it is first drawn, since the OpenGL context belongs to one thread."""

    def files(self, house: House) -> list[Path]:
        open_context(self._device)
        return super().files(house)

    def _key_of(self, house: House) -> Hashable:
        return content_digest(self.files(house))

    def _load(self, house: House) -> _LoadedHouse:
        return _LoadedHouse(self._locate(house.scan), self._device)

    def _draw(
        self, scenes: Sequence[Any], position_F3: np.ndarray, axes_F33: np.ndarray, intrinsics: Intrinsics
    ) -> Tensor:
        return (
            self._render_frames(scenes, position_F3, axes_F33, intrinsics, "COLOR").view(torch.int32)[..., 0] & 0xFFFFFF
        )

    def _draw_depth(
        self, scenes: Sequence[Any], position_F3: np.ndarray, axes_F33: np.ndarray, intrinsics: Intrinsics
    ) -> Tensor:
        return self._render_frames(scenes, position_F3, axes_F33, intrinsics, "DEPTH")

    def _render_frames(
        self,
        scenes: Sequence[_LoadedHouse],
        position_F3: np.ndarray,
        axes_F33: np.ndarray,
        intrinsics: Intrinsics,
        kind: str,
    ) -> Tensor:
        def draw(on_gpu: bool) -> Tensor:
            # habitat-sim copies on CUDA's default stream, which PyTorch's other streams do not wait for.
            if on_gpu and torch.cuda.current_stream(self._device) != torch.cuda.default_stream(self._device):
                raise RuntimeError("PyTorch is not on its default stream")
            poses = zip(scenes, position_F3, axes_F33, strict=True)
            return torch.stack(
                [scene.render(position, axes, intrinsics, kind, on_gpu) for scene, position, axes in poses]
            )

        return gpu_transfer(self._device).frames(draw, kind)
