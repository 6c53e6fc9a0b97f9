"""Meshes as a scanner would give them, and checks of a graph against the clean mesh."""

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from habitat_sdb.data.generated.floor_plan import cross_2d, plan_cells

Y_UP = np.array([[1.0, 0, 0], [0, 0, 1], [0, -1, 0]])
_BOX_FACES = np.array([[4, 5, 7, 6], [1, 3, 7, 5], [0, 4, 6, 2], [2, 6, 7, 3], [0, 1, 5, 4], [0, 2, 3, 1]])


def box(x0, x1, y0, y1, z0, z1):
    corners = np.array([[x, y, z] for z in (z0, z1) for y in (y0, y1) for x in (x0, x1)], float)
    return corners[_BOX_FACES][:, [[0, 1, 2], [0, 2, 3]]].reshape(-1, 3, 3)


def two_storeys():
    """Two rooms on each storey, with doors 0.8 m wide, a window between the lower two, stairs, furniture and a roof.

    Returns the triangles, and points on the floor that can be walked to.
    """
    parts = [box(0, 10, 0, 7, -0.2, 0), box(0, 10, 0, 7, 5.6, 5.8)]
    parts += [box(-0.2, 0, 0, 7, 0, 5.6), box(10, 10.2, 0, 7, 0, 5.6)]
    parts += [box(0, 10, -0.2, 0, 0, 5.6), box(0, 10, 7, 7.2, 0, 5.6)]
    # The upper floor leaves a well for the stairs, with a banister beside it.
    parts += [box(0, 10, 1, 7, 2.7, 2.9), box(5.2, 10, 0, 1, 2.7, 2.9), box(0, 5.2, 1, 1.05, 2.9, 3.8)]
    parts += [box(1.2 + 0.25 * step, 5.2, 0, 1, 0, 2.9 * (step + 1) / 16) for step in range(16)]
    for z in (0, 2.9):
        parts += [box(6.5, 6.6, 0, 2, z, z + 2.7), box(6.5, 6.6, 3.5, 5, z, z + 2.7), box(6.5, 6.6, 5.8, 7, z, z + 2.7)]
        parts += [box(6.5, 6.6, 2, 3.5, z, z + 0.9), box(6.5, 6.6, 2, 5.8, z + 2.05, z + 2.7)]
        parts += [box(8, 10, 0.5, 2.3, z, z + 0.5), box(2, 4, 3.5, 4.5, z + 0.7, z + 0.75)]
        parts += [box(0, 0.6, 5, 7, z, z + 2)]
    x, y, z = np.meshgrid(np.arange(0.8, 10, 0.4), np.arange(1.3, 7, 0.4), [0, 2.9])
    return np.concatenate(parts), np.stack([x, y, z], -1).reshape(-1, 3)


def subdivided(triangles, longest):
    done = []
    while len(triangles):
        sides = np.linalg.norm(np.roll(triangles, -1, 1) - triangles, axis=2)
        order = (sides.argmax(1)[:, None] + np.arange(3)) % 3
        large = sides.max(1) > longest
        done.append(triangles[~large])
        a, b, c = np.take_along_axis(triangles, order[..., None], 1)[large].transpose(1, 0, 2)
        triangles = np.concatenate([np.stack([a, (a + b) / 2, c], 1), np.stack([(a + b) / 2, b, c], 1)])
    return np.concatenate(done)


def roughened(triangles, seed=0, longest=0.25):
    """Small triangles with 1 cm of noise, 3% of them missing, a hole 0.6 m wide in every 10 m2, and floating scraps."""
    rng = np.random.default_rng(seed)
    triangles = subdivided(triangles, longest)
    place = np.rint(triangles * 1000).astype(np.int64) @ [73856093, 19349663, 83492791]
    triangles = triangles + rng.normal(0, 0.01, (100_003, 3))[place % 100_003]
    area = np.linalg.norm(np.cross(*(triangles[:, 1:] - triangles[:, :1]).transpose(1, 0, 2)), axis=1) / 2
    middles = triangles.mean(1)
    holes = rng.choice(middles, int(area.sum() / 10), p=area / area.sum())
    kept = (KDTree(holes).query(middles, distance_upper_bound=0.3)[0] > 0.3) & (rng.random(len(middles)) > 0.03)
    scraps = rng.uniform(middles.min(0) - 1, middles.max(0) + 1, (len(holes) // 5, 1, 3))
    return np.concatenate([triangles[kept], scraps + rng.normal(0, 0.03, (len(scraps), 3, 3))])


def turn(degrees):
    return Rotation.from_euler("z", degrees, degrees=True).as_matrix()


def crossings(triangles, starts, ends):
    """Returns how many of the segments pass through a triangle, by the Moller-Trumbore test."""
    count = 0
    low, high = triangles.min(1), triangles.max(1)
    for start, end in zip(starts, ends, strict=True):
        near = triangles[((high >= np.minimum(start, end)) & (low <= np.maximum(start, end))).all(1)]
        first, second, offset = near[:, 1] - near[:, 0], near[:, 2] - near[:, 0], start - near[:, 0]
        p, q = np.cross(end - start, second), np.cross(offset, first)
        with np.errstate(all="ignore"):
            u, v, t = np.array([(offset * p).sum(1), q @ (end - start), (second * q).sum(1)]) / (first * p).sum(1)
            count += ((u >= 0) & (v >= 0) & (u + v <= 1) & (t >= 0) & (t <= 1)).any()
    return count


def share_covered(floor_points, viewpoint_feet):
    """Returns the share of points that have a viewpoint within 2.5 m and within 1.5 m of their own height."""
    near = KDTree(viewpoint_feet).query_ball_point(floor_points, 2.5)
    rises = (np.abs(viewpoint_feet[found, 2] - point[2]) for point, found in zip(floor_points, near, strict=True))
    return np.mean([(rise < 1.5).any() for rise in rises])


def true_floor(house):
    """Returns points all over the floor that a generated house's own graph reaches."""
    part = connected_components(house.joined_NN)[1]
    points = []
    for cell, reached in zip(plan_cells(house), part == np.bincount(part).argmax(), strict=True):
        if reached and cell.has_floor:
            starts, ends = np.array([[side.start, side.end] for side in cell.sides]).transpose(1, 0, 2)
            axes = [
                np.arange(np.floor(low), high, 0.25) for low, high in zip(starts.min(0), starts.max(0), strict=True)
            ]
            grid = np.stack(np.meshgrid(*axes), -1).reshape(-1, 2)
            inside = (cross_2d(ends - starts, grid[:, None] - starts) > 0).all(1)
            points.append(np.insert(grid[inside], 2, cell.floor_z, axis=1))
    return np.concatenate(points)


def write_ply(path, triangles):
    """Writes a binary PLY whose vertices are coloured by their place."""
    vertices = np.zeros(3 * len(triangles), [("position", "<f4", 3), ("colour", "u1", 3)])
    vertices["position"] = triangles.reshape(-1, 3)
    vertices["colour"] = 128 + 100 * np.sin(vertices["position"])
    faces = np.zeros(len(triangles), [("count", "u1"), ("corners", "<i4", 3)])
    faces["count"] = 3
    faces["corners"] = np.arange(len(vertices)).reshape(-1, 3)
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(vertices)}"]
    header += [f"property float {axis}" for axis in "xyz"]
    header += [f"property uchar {channel}" for channel in ("red", "green", "blue")]
    header += [f"element face {len(faces)}", "property list uchar int vertex_indices", "end_header", ""]
    path.write_bytes("\n".join(header).encode() + vertices.tobytes() + faces.tobytes())
    return path
