"""`habitat_sdb.navigate` and `habitat_sdb.panorama`."""

import math
import re
from itertools import pairwise
from pathlib import Path

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from habitat_sdb import __version__
from habitat_sdb.api.results import Picture, Route, Video
from habitat_sdb.api.settings import DataFolders, changes_to_run, config_of
from habitat_sdb.common.allocator import keeping_freed_memory
from habitat_sdb.common.disk_cache import content_digest, digest
from habitat_sdb.common.errors import UserError, did_you_mean, name_a_few
from habitat_sdb.common.files import PathLike, atomic_path
from habitat_sdb.common.outputs import check_output, check_writable, tag_of
from habitat_sdb.common.tensors import resolve_device
from habitat_sdb.configs.loading import Overrides, options
from habitat_sdb.configs.schema import Config
from habitat_sdb.data.episodes import Episode
from habitat_sdb.data.folder import DataFolder, open_data
from habitat_sdb.data.houses import House
from habitat_sdb.policies.model import Model
from habitat_sdb.reports.recording import DEFAULT_FPS, DEFAULT_SIZE, clip_of_model, write_video
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.runs.origin import Origin
from habitat_sdb.scans.plans import draw_floor_plans, labels_of
from habitat_sdb.scans.visiting import config_for_scans
from habitat_sdb.vision.rays import Rays
from habitat_sdb.vision.sources.base import CameraPose
from habitat_sdb.vision.sources.factory import for_filming, open_source

_MAX_CHARACTERS = 10_000
# The PNG text that marks a map as ours. It holds a digest of what the map shows.
_MAP_KEY = "habitat-sdb map"


def navigate(
    run: PathLike,
    instruction: str,
    overrides: Overrides = (),
    *,
    scan: str,
    start: str | int | None = None,
    heading_deg: float = 0,
    checkpoint: PathLike = "best",
    video: bool = True,
    size: tuple[int, int] = DEFAULT_SIZE,
    fps: int = DEFAULT_FPS,
    out: PathLike | None = None,
    data: DataFolders = None,
) -> Route:
    """Has a run's agent follow an instruction in a house, and writes the house's labelled map and a video.

    `start` is a viewpoint's id or its label on the map; by default it is the most central one. `heading_deg` is
    clockwise from the top of the map.
    """
    instruction = " ".join(instruction.split())
    if not 0 < len(instruction) <= _MAX_CHARACTERS:
        raise UserError(f"The instruction must have 1 to {_MAX_CHARACTERS:,} characters.")
    if not math.isfinite(heading_deg):
        raise UserError(f"The heading must be a number of degrees, not {heading_deg}.")
    run_folder = RunFolder.to_evaluate(run, out)
    folder = run_folder.results if out else run_folder.results / "routes"
    check_writable("--out", [folder])
    opened, config = run_folder.open(str(checkpoint), changes_to_run(overrides, data))
    origin = Origin.of(run_folder, opened, config, str(checkpoint))
    config = config_for_scans(config, [scan])
    data_folder = open_data(config.data, config.benchmark.name)
    house = _house(data_folder, scan)
    maps = _write_maps(config, data_folder, house, folder)
    first = _central_viewpoint(house) if start is None else _viewpoint(house, str(start), f"See {maps[0]}.")

    heading = math.radians(heading_deg) % math.tau
    words = "_".join(re.findall(r"[a-z0-9]+", instruction.lower())[:5])[:40]
    instr_id = "-".join(filter(None, [words, tag_of(instruction, scan, house.viewpoints[first], heading)]))
    # With no path beyond its start, an episode has no goal and gets no score.
    episode = Episode(instr_id, scan, instruction, heading, (first,))
    with keeping_freed_memory():
        model = opened.model(config, resolve_device(config.device))
        clip = clip_of_model(run_folder.name, model, origin, data_folder, episode)
    notes = _unread_words(model, instruction)
    if start is None:
        notes.insert(0, f"Started at {labels_of(house)[first]}, the most central viewpoint. The map shows the others.")
    if len(clip.trace.decisions) == config.policy.max_steps:
        notes.append(f"The agent used all of its policy.max_steps={config.policy.max_steps} steps.")
    film = None
    if video:
        try:
            film = Video(write_video([clip], config, data_folder, folder, size, fps))
        except UserError as error:
            if not config.vision.stored:
                raise
            notes.append(f"There is no video, since stored features hold no pictures: {error}")

    trajectory = clip.trace.trajectory
    return Route(
        scan=scan,
        trajectory=[house.viewpoints[index] for index in trajectory],
        length_m=sum(math.dist(*house.position_N3[[here, there]]) for here, there in pairwise(trajectory)),
        object_id=clip.trace.predicted_object.object_id,
        video=film,
        maps=maps,
        notes=notes,
    )


def panorama(
    source: PathLike, scan: str, viewpoint: str | int, overrides: Overrides = (), *, data: DataFolders = None
) -> np.ndarray:
    """Returns the 36 views at a viewpoint, as (36, H, W, 3) uint8 RGB, by the camera of a run or an experiment."""
    is_experiment = source in options() or Path(source).suffix.lower() in (".yaml", ".yml")
    if is_experiment:
        config = config_of(source, overrides, data)
    else:
        changes = changes_to_run(overrides, data)
        # No agent sees these pictures, so the camera may differ from the run's.
        changes["eval"] = {"other_pictures": True}
        config = RunFolder.to_evaluate(source).open("best", changes)[1]
    data_folder = open_data(config.data, config.benchmark.name)
    house = _house(data_folder, scan)
    index = _viewpoint(house, str(viewpoint), f"It has {name_a_few(house.viewpoints)}.")
    vision = for_filming(config_for_scans(config, [scan]).vision, data_folder, scan)
    device = resolve_device(config.device)
    rays = Rays.of_views(*vision.camera, device)
    return open_source(vision, data_folder, device).look([CameraPose(house, index)], rays)[0].cpu().numpy()


def _house(data: DataFolder, scan: str) -> House:
    known = data.scans()
    if scan not in known:
        remedy = did_you_mean(scan, known) or f"They are {name_a_few(known)}."
        raise UserError(f"No house in the data folders is called '{scan}'. {remedy} --data adds a folder.")
    return data.house(scan)


def _viewpoint(house: House, name: str, remedy: str) -> int:
    """Returns the index of the viewpoint with this id, or of the only one whose id begins so."""
    if name in house.index:
        return house.index[name]
    matches = [viewpoint for viewpoint in house.viewpoints if viewpoint.startswith(name)]
    if len(matches) != 1:
        problem = "several viewpoints that begin with" if matches else "no viewpoint"
        raise UserError(f"{house.scan} has {problem} '{name}'. {remedy}")
    return house.index[matches[0]]


def _central_viewpoint(house: House) -> int:
    """Returns the viewpoint nearest to all others, in the graph's largest connected part."""
    distance_NN = house.distance_NN
    reachable_NN = np.isfinite(distance_NN)
    return int(np.lexsort((distance_NN.sum(1, where=reachable_NN), -reachable_NN.sum(1)))[0])


def _unread_words(model: Model, instruction: str) -> list[str]:
    """Returns a note for the words that the agent's tokenizer lacks, and one if the instruction is cut short."""
    encoding = model.tokenizer.encode(instruction)
    tokens = zip(encoding.tokens, encoding.offsets, strict=True)
    unknown = dict.fromkeys(instruction[begin:end] for token, (begin, end) in tokens if token in ("[UNK]", "<unk>"))
    notes = [f"This agent has never met {name_a_few(map(repr, unknown), 8)}."] if unknown else []
    if encoding.overflowing:
        notes.append(f"The agent reads only the first {model.config.policy.max_tokens} tokens of the instruction.")
    return notes


def _write_maps(config: Config, data: DataFolder, house: House, folder: Path) -> list[Picture]:
    """Writes a labelled plan of each floor, unless those that are there already show this very house."""
    source = open_source(for_filming(config.vision, data, house.scan, "mesh"), data, resolve_device(config.device))
    try:
        meshes = source.files(house)
    except UserError:
        # Skyboxes and stored features come without a mesh, so the plan shows the graph alone.
        meshes = []
    graph = house.viewpoints, house.position_N3.tobytes(), house.joined_NN.tobytes()
    shown = digest(__version__, *graph, meshes and content_digest(meshes))

    def path_of(floor: int) -> Path:
        return folder / f"{house.scan}.floor{floor}.png"

    check_output("--out", path_of(1), _map_mark)
    mark, _, floors = (_map_mark(path_of(1)) if path_of(1).exists() else "").partition(" of ")
    paths = [path_of(floor + 1) for floor in range(int(floors))] if mark == shown else []
    if not (paths and all(path.exists() for path in paths)):
        plans = draw_floor_plans(house, source if meshes else None)
        paths = [path_of(floor + 1) for floor in range(len(plans))]
        text = PngInfo()
        text.add_text(_MAP_KEY, f"{shown} of {len(plans)}")
        for path, plan in zip(paths, plans, strict=True):
            check_output("--out", path, _map_mark)
            with atomic_path(path) as scratch:
                plan.save(scratch, pnginfo=text, compress_level=1)
    return list(map(Picture, paths))


def _map_mark(path: Path) -> str:
    with Image.open(path) as picture:
        return picture.info.get(_MAP_KEY, "")
