"""Graphs found in meshes, against the clean mesh's own triangles and floor."""

from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from habitat_sdb.common.errors import UserError
from habitat_sdb.data.generated.builder import build_house
from habitat_sdb.data.generated.demo import make_house
from habitat_sdb.data.generated.stand_ins import room_types
from habitat_sdb.scans.survey import Survey
from habitat_sdb.scans.upright import find_upright
from tests.scans.coverage import measured
from tests.scans.scanned import box, true_floor, turn, two_storeys

MESH = Path("scan.ply")
WALLS = box(0, 5, 0, 4, 0, 2.6)[2:10, ::-1]
TO_CAMERA = np.array([0, 0, 1.5])


def built(house, rooms):
    surfaces = build_house(house, rooms, np.random.default_rng(0))
    return np.concatenate([surface.corners_T33 for surface in surfaces]), true_floor(house)


def surveyed(triangles):
    return Survey("home", triangles.astype(np.float32), MESH)


def check(triangles, floor, rough):
    found = measured(triangles, floor, 0 if rough else None)
    assert found["crossings"] == 0 and found["covered"] >= 0.95 and 1.8 < found["length"] < 2.5
    return found


@pytest.mark.parametrize("rough", [False, True])
def test_a_demo_house_is_covered_as_densely_as_matterport3ds(rough):
    found = check(*built(*make_house("demo", np.random.default_rng(0))), rough)
    assert 3.3 < found["neighbours"] < 4.7


@pytest.mark.parametrize("rough", [False, True])
def test_two_storeys_are_joined_by_their_stairs_and_doors_not_their_windows_roof_or_furniture(rough):
    found = check(*two_storeys(), rough)
    starts, ends = found["starts"], found["ends"]
    through = (starts[:, 0] < 6.55) != (ends[:, 0] < 6.55)
    share = (6.55 - starts[through, 0]) / (ends - starts)[through, 0]
    crossed_at = starts[through, 1] + share * (ends - starts)[through, 1]
    assert len(crossed_at) >= 2 and ((crossed_at > 5) & (crossed_at < 5.8)).all()
    feet = found["position"] - TO_CAMERA
    between_floors = np.abs(feet[:, 2:] - [0, 2.9]).min(1) > 0.1
    assert between_floors.any() and (feet[between_floors, 1] < 1).all()


@pytest.mark.parametrize(("scan", "rough"), [("oLBMNvg9in8", True), ("EU6Fwq7SyZv", None)])
def test_the_stand_ins_with_the_most_tangled_stairs_are_covered(real_data, scan, rough):
    house = real_data.house(scan)
    types = room_types(real_data)[scan]
    check(*built(house, [types.get(name, "other room") for name in house.viewpoints]), rough)


def test_a_wider_spacing_puts_one_viewpoint_in_each_of_the_demos_rooms():
    true, rooms = make_house("demo", np.random.default_rng(0))
    house = Survey("home", built(true, rooms)[0], MESH, spacing_m=4.7).house()
    apart = np.linalg.norm(house.position_N3[:, None] - true.position_N3, axis=2)
    assert apart.min(0).max() < 1.5 and len(house) <= len(true) + 2


def test_a_roof_is_no_storey():
    marks = surveyed(two_storeys()[0]).marks()
    assert len(marks.levels) == 2 and not marks.left_out


def test_a_given_scale_that_is_ten_times_too_large_is_refused():
    with pytest.raises(UserError, match=r"millimetres, pass --scale 0\.001"):
        find_upright(10 * box(0, 3, 0, 4, 0, 2.5)[:, ::-1], MESH, "z", 0.01)


def test_a_bed_that_is_larger_than_the_floor_beside_it_gets_no_viewpoint():
    room = np.concatenate([box(0, 3.6, 0, 2.6, 0, 2.6)[:, ::-1], box(1.2, 3.6, 0, 2.6, 0, 0.55)])
    assert surveyed(room).house().position_N3[:, 2].max() == 1.5


def two_rooms(*between):
    shell = box(0, 10, 0, 4, 0, 2.6)[:, ::-1]
    return np.concatenate([shell, box(5, 5.1, 0, 1.5, 0, 2.6), box(5, 5.1, 2.5, 4, 0, 2.6), *between])


@pytest.mark.parametrize(
    ("between", "joined", "guessed"),
    [
        ([box(5, 5.1, 1.5, 2.5, 2.05, 2.6)], True, False),
        ([box(5, 5.1, 1.5, 2.5, 2.05, 2.6), box(4.8, 5.3, 1.5, 2.5, 0, 0.45)], True, True),
        ([box(5, 5.1, 1.5, 2.5, 2.05, 2.6), box(5, 5.1, 1.5, 2.5, 0, 0.8)], False, False),
        ([box(5, 5.1, 1.5, 2.25, 0, 2.6)], False, False),
    ],
    ids=["door", "clutter", "window", "crack"],
)
def test_only_a_door_joins_two_rooms(between, joined, guessed):
    survey = surveyed(two_rooms(*between))
    east = survey.house().position_N3[:, 0] > 5
    assert (east.any() and not east.all()) == joined
    assert (bool(survey.marks().guessed), bool(survey.marks().left_out)) == (guessed, not joined)


@pytest.mark.parametrize(
    ("degrees", "up", "tilt"), [(-90, "y", 0), (180, "-z", 0), (90, "-y", 0), (7, "z", 7), (-55, "y", 35)]
)
def test_any_way_up_is_found_and_levelled(degrees, up, tilt):
    tipped = Rotation.from_euler("x", degrees, degrees=True).as_matrix()
    upright = find_upright(two_storeys()[0] @ turn(20).T @ tipped.T, MESH, None, None)
    assert (upright.up, round(upright.tilt_deg)) == (up, tilt)
    np.testing.assert_allclose(tipped[:, 2] @ upright.turn_33, [0, 0, 1], atol=0.01)


def test_a_lamp_does_not_turn_an_empty_room_upside_down():
    room = np.concatenate([box(0, 4, 0, 5, 0, 2.6)[:, ::-1], box(1.5, 2.4, 2, 2.9, 2, 2.1)])
    assert find_upright(room, MESH, None, None).up == "z"


def test_a_bare_cube_of_a_room_needs_its_up_axis_given():
    room = box(0, 3, 0, 3, 0, 3)[:, ::-1]
    with pytest.raises(UserError, match=r"Cannot tell which way is up in scan\.ply\. Pass --up"):
        find_upright(room, MESH, None, None)
    assert find_upright(room, MESH, "y", None).up == "y"


@pytest.mark.parametrize(
    ("units", "metres"), [("millimetres", 0.001), ("centimetres", 0.01), ("inches", 0.0254), ("feet", 0.3048)]
)
def test_other_units_are_refused_by_name(units, metres):
    with pytest.raises(UserError, match=f"implausible scale.*{units}, pass --scale {metres}"):
        find_upright(two_storeys()[0] / metres, MESH, None, None)


@pytest.mark.parametrize(
    "mesh",
    [WALLS, box(0, 5, 0, 4, 0, 2.6), np.concatenate([WALLS, box(1, 3, 1, 3, 0, 0.5)])],
    ids=["walls", "inside out", "a bed"],
)
def test_a_mesh_with_no_floor_is_refused(mesh):
    with pytest.raises(UserError, match=r"scan\.ply has no floor"):
        surveyed(mesh)
