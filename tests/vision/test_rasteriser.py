import os
import subprocess
import sys
from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from habitat_sdb.bench.rooms import rooms_file
from habitat_sdb.data.angles import camera_axes
from habitat_sdb.data.houses import unconnected_house
from habitat_sdb.data.mesh import Mesh, Surface, Texture
from habitat_sdb.vision.cameras import pinhole
from habitat_sdb.vision.meshes.formats import read_mesh
from habitat_sdb.vision.raster import cpu
from habitat_sdb.vision.rays import Rays
from habitat_sdb.vision.rooms import camera_positions
from habitat_sdb.vision.scene import build_scene
from habitat_sdb.vision.sources.base import CameraPose
from habitat_sdb.vision.sources.factory import open_renderer
from tests.helpers import CPU, psnr
from tests.vision.labelled import needs_habitat_sim

needs_numba_cuda = pytest.mark.skipif(sys.platform != "linux", reason="numba-cuda is installed on Linux only")


def render_picture(mesh, axes, width, height, focal):
    camera = torch.from_numpy(pinhole(np.zeros(3), axes, width, height, focal))
    return cpu.draw([build_scene(mesh)], camera, height, width)[0, ..., None].view(torch.uint8)[..., :3].numpy()


def look_at_rooms(houses, viewpoints, rays, renderer="builtin"):
    """Houses are named by the seed of their scene."""
    source = open_renderer(renderer, lambda scan: rooms_file(50_000, 512, int(scan)), rays.device)
    return source.look([CameraPose(*pose) for pose in zip(houses, viewpoints, strict=True)], rays).cpu()


def soup(seed, count=300, size=1.5):
    """Random triangles all round the origin, each in a colour that encodes its number."""
    rng = np.random.default_rng(seed)
    corners = (rng.uniform(-9, 9, (count, 1, 3)) + rng.normal(0, size, (count, 3, 3))).astype(np.float32)
    number = np.arange(1, count + 1)
    palette = Image.fromarray(np.stack([number % 256, number // 256, 0 * number], 1)[None].astype(np.uint8))
    uv = np.stack([(number - 0.5) / count, 0 * number + 0.5], 1)[:, None].repeat(3, 1)
    return corners, Mesh([Surface(corners, uv, Texture(palette))])


def ray_cast(corners, rays):
    """The number of the nearest front face along each ray from the origin, or 0."""
    a, b, c = corners.astype(float).transpose(1, 0, 2)
    weights = np.stack([rays @ np.cross(p, q).T for p, q in ((b, c), (c, a), (a, b))])
    depth = (a * np.cross(b, c)).sum(1) / weights.sum(0)
    depth = np.where((weights < 0).all(0) & (depth > 0.01), depth, np.inf)
    return np.where(np.isfinite(depth.min(-1)), depth.argmin(-1) + 1, 0)


@given(st.integers(0, 10_000), st.floats(0, 6.3), st.floats(-1.5, 1.5), st.sampled_from([0.3, 1.5, 6.0]))
def test_visibility_matches_a_ray_caster(seed, heading, elevation, size):
    (corners, mesh), axes = soup(seed, size=size), camera_axes(heading, elevation)
    picture = render_picture(mesh, axes, 50, 37, 30).astype(int)
    x, y = np.meshgrid((np.arange(50) - 24.5) / 30, (np.arange(37) - 18) / 30)
    expected = ray_cast(corners, np.stack([x, y, np.ones_like(x)], -1) @ axes)
    assert np.mean(picture[..., 0] + 256 * picture[..., 1] != expected) < 0.01


@pytest.mark.parametrize("sheet", ["two_rooms_at_2.5_2.0_1.5", "two_rooms.basis_at_6.0_1.2_1.4"])
def test_views_match_habitat_sim(sheet, real_root, cli, tmp_path):
    scene, position = sheet.split("_at_")
    command = ["render", real_root / "scenes" / f"{scene}.glb", "--at", *position.split("_"), "--out"]
    assert cli(*command, tmp_path / "views.png")[0] == cli(*command, tmp_path / "views.npy")[0] == 0
    ours = np.asarray(Image.open(tmp_path / "views.png"))
    assert psnr(ours, Image.open(real_root / "expected" / "views" / f"{sheet}.jpg")) >= 33
    assert (np.load(tmp_path / "views.npy")[14] == ours[224:448, 448:672]).all()


@needs_habitat_sim
def test_views_match_habitat_sim_running_here():
    from habitat_sdb.bench.habitat_sim_peer import HabitatSimViews

    house, rays = unconnected_house("0", camera_positions(2, seed=5)), Rays.of_views(224, 224, 60, CPU)
    stock = HabitatSimViews(rooms_file(50_000, 512), 36, CPU)
    for renderer in ("builtin", "habitat_sim"):
        views = look_at_rooms([house] * 2, [0, 1], rays, renderer)
        assert min(psnr(ours, stock(position)) for ours, position in zip(views, house.position_N3, strict=True)) >= 33


def wall(image, repeats, wrap=10497):
    corners = np.array([[-1, 1, 1], [-1, 1, -1], [1, 1, -1], [1, 1, 1]], np.float32)
    uv, fan = np.array([[0, 0], [0, 1], [1, 1], [1, 0]]) * repeats, [[0, 1, 2], [0, 2, 3]]
    mesh = Mesh([Surface(corners[fan], uv[fan], Texture(image, wrap, wrap))])
    return render_picture(mesh, camera_axes(0.0, 0.0), 32, 32, 16)


def test_a_distant_checkerboard_is_grey():
    board = Image.fromarray(np.indices((64, 64)).sum(0) % 2 == 0).convert("RGB")
    assert np.abs(wall(board, 7.3) - 127.5).max() < 2


@pytest.mark.parametrize(("wrap", "padding"), [(10497, "wrap"), (33071, "edge"), (33648, "symmetric")])
def test_wrap_modes(wrap, padding):
    texels = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
    expected = np.pad(texels, ((0, 16), (0, 16), (0, 0)), padding)
    assert np.abs(wall(Image.fromarray(texels), 2, wrap).astype(int) - expected).max() <= 3


def test_a_batch_may_mix_houses():
    houses, rays = [unconnected_house(scan, camera_positions(3)) for scan in "01"], Rays.of_views(24, 16, 60, CPU)
    together = look_at_rooms([houses[0], houses[1], houses[0]], [0, 1, 2], rays)
    assert together.shape == (3, 36, 16, 24, 3)
    for index, views in enumerate(together):
        assert torch.equal(views, look_at_rooms([houses[index % 2]], [index], rays)[0])


def textured_soup(seed, count):
    corners, rng = soup(seed, count, 4.0)[0], np.random.default_rng(seed)
    image = Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).resize((32, 32))
    return Mesh(
        [
            Surface(
                corners,
                rng.uniform(-1, 2, (count, 3, 2)),
                Texture(image),
                rng.integers(256, size=(count, 3, 3)) if seed else None,
            )
        ]
    )


def compare_drivers():
    """Runs in a process that has numba's CUDA simulator switched on."""
    # The CPU's kernels must compile first, since the simulator swaps one of their steps for its own.
    cpu.draw([build_scene(textured_soup(0, 1))], torch.zeros(1, 12), 1, 1)
    from habitat_sdb.vision.cameras import cube_taps
    from habitat_sdb.vision.raster import gpu

    gpu.LIST_BLOCKS, gpu.QUEUE_LENGTH, gpu.SMALL_PIXELS, gpu.BLOCK = 2, 6, 30, (4, 2)
    # The scenes differ in their numbers of clusters, and only the second has coloured vertices.
    first, second = (build_scene(textured_soup(seed, count)) for seed, count in ((0, 60), (1, 140)))
    scenes = [first, second, first, second, second, first]
    cameras = torch.from_numpy(pinhole(np.zeros(3), camera_axes(np.arange(6.0), 0.2), 18, 18, 9))
    expected, ours = (driver.draw(scenes, cameras, 18, 18) for driver in (cpu, gpu))
    difference = (ours.view(torch.uint8).int() - expected.view(torch.uint8)).abs()
    assert (expected != 0).float().mean() > 0.5 and (difference > 2).float().mean() < 0.002
    taps = torch.from_numpy(cube_taps(np.random.default_rng(0).normal(size=(50, 3)), 18))
    assert torch.equal(gpu.resample(expected[None], taps), cpu.resample(expected[None], taps))
    turns = torch.from_numpy(camera_axes(np.arange(2.0), 0.2)).float().view(2, 9)
    photographs = [expected, expected[:, :10, :10].contiguous()], turns, torch.randn(50, 3)
    assert (gpu.look_up(*photographs).int() - cpu.look_up(*photographs)).abs().max() <= 1

    # Small clusters at every distance, so that each shell lists some and nearer shells hide others.
    rooms = [build_scene(read_mesh(rooms_file(3000, 16)))]
    camera = torch.from_numpy(pinhole(np.array([1.0, 2, 1.5]), camera_axes(1.5, 0.0), 32, 20, 40))
    expected, ours = (driver.draw(rooms, camera, 20, 32, shaded=False).float() for driver in (cpu, gpu))
    assert torch.isclose(ours, expected, rtol=1e-3).float().mean() > 0.99
    assert expected.max() > 4 * expected[expected > 0].min()


def test_cuda_kernels_match_the_cpu_in_the_simulator():
    command = [sys.executable, "-c", "from tests.vision.test_rasteriser import *; compare_drivers()"]
    finished = subprocess.run(command, env=os.environ | {"NUMBA_ENABLE_CUDASIM": "1"}, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr


@pytest.fixture
def launches(monkeypatch):
    """The CUDA driver's launches, as (kernel, arguments). None of them runs."""
    from habitat_sdb.vision.raster import gpu

    launched = []
    monkeypatch.setattr(
        type(gpu.shade), "__getitem__", lambda kernel, grid: lambda *arguments: launched.append((kernel, arguments))
    )
    monkeypatch.setattr(gpu, "_view", torch.Tensor.numpy)
    monkeypatch.setattr(gpu, "_torch_stream", nullcontext)
    return launched


def launch_everything(num_houses):
    from habitat_sdb.vision.raster import gpu

    scenes = [build_scene(textured_soup(seed, 10)) for seed in range(num_houses)] * 6
    faces = gpu.draw(scenes, torch.zeros(len(scenes), 12), 4, 4).view(num_houses, 6, 4, 4)
    gpu.resample(faces, torch.zeros(5, dtype=torch.int64))
    gpu.look_up(list(faces), torch.zeros(num_houses, 9), torch.zeros(5, 3))


@needs_numba_cuda
@pytest.mark.parametrize("num_houses", [1, 5])
def test_the_launches_do_not_grow_with_the_houses(num_houses, launches):
    launch_everything(num_houses)
    expected = {"cull": 4, "draw_small": 4, "draw_large": 4, "find_farthest": 3}
    expected |= {"shade": 1, "resample_pixels": 1, "look_up_pixels": 1}
    assert Counter(kernel.__name__ for kernel, _ in launches) == expected


@needs_numba_cuda
def test_a_kernel_is_given_no_address_that_it_would_misread(launches):
    from habitat_sdb.vision.raster import gpu

    scene = build_scene(textured_soup(0, 10))
    for corners in (scene.corners_T9.double(), scene.corners_T9[::2]):
        with pytest.raises(ValueError, match="contiguous"):
            gpu.draw([scene._replace(corners_T9=corners)], torch.zeros(1, 12), 4, 4)


@needs_numba_cuda
def test_cuda_kernels_compile_to_single_precision(launches, monkeypatch):
    import numba
    from numba import cuda
    from numba.cuda import dispatcher

    from habitat_sdb.vision.raster import gpu

    # Nested device functions ask the current device for its architecture, and CI has none.
    monkeypatch.setattr(dispatcher, "get_current_device", lambda: SimpleNamespace(compute_capability=(8, 0)))
    launch_everything(2)
    for kernel, arguments in dict(launches).items():
        ptx, _ = cuda.compile_ptx(kernel.py_func, tuple(map(numba.typeof, arguments)), cc=(8, 0), device=False)
        assert ".entry" in ptx and ".f64" not in ptx
        assert ("atom.global.max.s64" in ptx) == (kernel in (gpu.draw_small, gpu.draw_large))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_gpu_draws_what_the_cpu_draws():
    houses, views = [unconnected_house(scan, camera_positions(4)) for scan in "01"], []
    for device in (CPU, torch.device("cuda", 0)):
        views.append(look_at_rooms(houses * 2, range(4), Rays.of_views(224, 224, 60, device)))
    assert psnr(*views) > 45
