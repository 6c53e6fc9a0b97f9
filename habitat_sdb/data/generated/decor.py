"""What each type of room looks like: its walls, its floor and the piece of furniture that marks it."""

from typing import NamedTuple

import numpy as np
from PIL import Image, ImageColor, ImageDraw

# Across, out from the wall and up, in metres: x0, x1, y0, y1, z0, z1, then a colour.
Box = tuple[float, float, float, float, float, float, str]

_WOOD = "#8a5a33"
_DARK = "#26262b"
_WHITE = "#f3f1ec"
_STEEL = "#aab2ba"


def _legs(half_width: float, y0: float, y1: float, height: float, colour: str) -> list[Box]:
    return [(x, x + 0.07, y, y + 0.07, 0, height, colour) for x in (-half_width, half_width - 0.07) for y in (y0, y1)]


def _seat(half_width: float, colour: str, cushion: str) -> list[Box]:
    arms = [(x, x + 0.2, 0, 0.85, 0, 0.62, colour) for x in (-half_width - 0.2, half_width)]
    back = (-half_width, half_width, 0, 0.25, 0, 0.9, colour)
    return [*arms, back, (-half_width, half_width, 0.25, 0.85, 0.08, 0.46, cushion)]


_BOOKS = ("#b3372f", "#2f6db3", "#e0b43a", "#3f8f5a", "#e9e2d0")
FURNITURE: dict[str, list[Box]] = {
    "bed": [
        (-0.75, 0.75, 0, 0.1, 0, 1.1, _WOOD),
        (-0.72, 0.72, 0.1, 0.55, 0.1, 0.52, _WHITE),
        (-0.75, 0.75, 0.55, 1.4, 0.1, 0.56, "#5b3fa8"),
        *[(x, x + 0.55, 0.14, 0.45, 0.52, 0.66, "#fbe9ef") for x in (-0.62, 0.07)],
    ],
    "sofa": _seat(0.7, "#a92c2c", "#cc4440"),
    "armchair": _seat(0.3, "#d98a1f", "#f0ad45"),
    "table": [
        (-0.75, 0.75, 0.15, 1.0, 0.72, 0.79, _WOOD),
        (-0.12, 0.12, 0.46, 0.7, 0.79, 1.05, "#3f9fc4"),
        *_legs(0.7, 0.2, 0.88, 0.72, _WOOD),
    ],
    "fridge": [
        (-0.85, -0.15, 0, 0.68, 0, 1.85, _STEEL),
        (-0.85, -0.15, 0.68, 0.69, 1.2, 1.23, _DARK),
        (-0.13, 0.85, 0, 0.6, 0, 0.86, _WHITE),
        (-0.13, 0.87, 0, 0.64, 0.86, 0.91, _DARK),
    ],
    "bathtub": [
        (-0.8, 0.8, 0, 0.75, 0, 0.56, _WHITE),
        (-0.7, 0.7, 0.1, 0.65, 0.56, 0.565, "#5cc4ee"),
        (-0.03, 0.03, 0, 0.06, 0.56, 1.9, _STEEL),
        (-0.1, 0.1, 0, 0.35, 1.9, 1.94, _STEEL),
    ],
    "bookcase": [
        (-0.8, 0.8, 0, 0.3, 0, 2.0, "#5a3820"),
        *[
            (
                0.3 * n - 0.74,
                0.3 * n - 0.47,
                0.3,
                0.33,
                0.47 * s + 0.1,
                0.47 * s + 0.45,
                _BOOKS[(n + 2 * s) % 5],
            )
            for n in range(5)
            for s in range(4)
        ],
    ],
    "desk": [
        (-0.7, 0.7, 0, 0.7, 0.7, 0.75, _WHITE),
        (-0.35, 0.35, 0.12, 0.16, 0.85, 1.28, _DARK),
        (-0.32, 0.32, 0.16, 0.165, 0.88, 1.25, "#57a7f2"),
        (-0.04, 0.04, 0.08, 0.12, 0.75, 0.95, _DARK),
        *_legs(0.68, 0.02, 0.6, 0.7, _DARK),
    ],
    "piano": [
        (-0.75, 0.75, 0, 0.35, 0, 1.3, _DARK),
        (-0.75, 0.75, 0.35, 0.6, 0.62, 0.72, _DARK),
        (-0.68, 0.68, 0.36, 0.59, 0.72, 0.75, _WHITE),
        *_legs(0.75, 0.35, 0.52, 0.62, _DARK),
    ],
    "plant": [
        (-0.2, 0.2, 0.25, 0.65, 0, 0.42, "#b5603a"),
        (-0.03, 0.03, 0.42, 0.48, 0.42, 0.9, _WOOD),
        (-0.42, 0.42, 0.05, 0.85, 0.85, 1.3, "#2f8f3f"),
        (-0.26, 0.26, 0.2, 0.7, 1.3, 1.7, "#49ad4f"),
    ],
    "television": [
        (-0.8, 0.8, 0, 0.4, 0, 0.45, _WOOD),
        (-0.7, 0.7, 0.1, 0.16, 0.55, 1.4, _DARK),
        (-0.66, 0.66, 0.16, 0.165, 0.6, 1.36, "#1f4f8f"),
    ],
    "washer": [
        *[(x, x + 0.65, 0, 0.62, 0, 0.9, _WHITE) for x in (-0.68, 0.03)],
        *[(x, x + 0.37, 0.62, 0.64, 0.25, 0.62, "#33465e") for x in (-0.54, 0.17)],
    ],
    "wardrobe": [
        (-0.6, 0.6, 0, 0.55, 0, 2.0, "#c79a62"),
        (-0.01, 0.01, 0.55, 0.56, 0.05, 1.95, _DARK),
    ],
    "lamp": [
        (-0.15, 0.15, 0.15, 0.45, 0, 0.04, _DARK),
        (-0.02, 0.02, 0.28, 0.32, 0.04, 1.4, _DARK),
        (-0.2, 0.2, 0.1, 0.5, 1.4, 1.75, "#ffe9a0"),
    ],
}
FRAME_COLOUR = _WHITE
COLOURS = sorted({box[-1] for boxes in FURNITURE.values() for box in boxes})
# Scans have their lighting baked in, and so do these: a shade for faces up, across, along and down.
SHADES = (1.0, 0.86, 0.72, 0.6)


class Decor(NamedTuple):
    """The colours of a room's walls and floor, and the furniture that marks it."""

    wall: str
    floor: str
    tiled: bool
    furniture: str | None


# Keyed by the first name that Matterport3D's region labels give each type.
ROOMS = {
    "bathroom": Decor("#7fdbe8", "#e6eef0", True, "bathtub"),
    "bedroom": Decor("#e79ac8", "#a98bb5", False, "bed"),
    "closet": Decor("#9a7550", "#6b5540", False, "wardrobe"),
    "dining room": Decor("#d9534a", "#7a4a2b", False, "table"),
    "entryway": Decor("#f0a884", "#55565c", True, "lamp"),
    "familyroom": Decor("#b7d957", "#b08a5a", False, "television"),
    "garage": Decor("#73777d", "#4b4d52", True, "washer"),
    "hallway": Decor("#e9e4d8", "#b98b57", False, None),
    "library": Decor("#2f7552", "#6b3f26", False, "bookcase"),
    "laundryroom": Decor("#a9a4f0", "#d5d8de", True, "washer"),
    "kitchen": Decor("#f2dc5d", "#d8d2c4", True, "fridge"),
    "living room": Decor("#7cc68a", "#c49a63", False, "sofa"),
    "meetingroom": Decor("#4f8f9c", "#565c66", True, "table"),
    "lounge": Decor("#ee8f35", "#8c6a4a", False, "piano"),
    "office": Decor("#4a74d0", "#8d9299", True, "desk"),
    "porch": Decor("#b5f0c8", "#a3623f", True, "plant"),
    "rec": Decor("#8a45b8", "#3c6b45", False, "armchair"),
    "stairs": Decor("#8c2f4f", "#d9b36c", False, None),
    "toilet": Decor("#35b5ad", "#e6eef0", True, None),
    "utilityroom": Decor("#8f8f45", "#66686b", True, "washer"),
    "tv": Decor("#2c2f6b", "#6b2630", False, "television"),
    "workout": Decor("#f0508f", "#2e3033", True, None),
    "outdoor": Decor("#8fc4fa", "#4f9a3c", True, "plant"),
    "balcony": Decor("#c9e4fb", "#8a8f96", True, "plant"),
    "other room": Decor("#b3b0aa", "#8f7b62", False, "lamp"),
    "bar": Decor("#5c2a1c", "#2b2220", False, "table"),
    "classroom": Decor("#dff0a0", "#7c8ea3", True, "desk"),
    "dining booth": Decor("#b8402a", "#d8c9a8", True, "table"),
    "spa": Decor("#d6a35c", "#3aa7c9", True, "bathtub"),
}

_SIZE = 256


def _grain(colour: str, tint: np.ndarray, rng: np.random.Generator, cells: tuple[int, int]) -> np.ndarray:
    noise = rng.normal(1, 0.035, cells).repeat(_SIZE // cells[0], 0).repeat(_SIZE // cells[1], 1)
    return noise[..., None] * tint * ImageColor.getrgb(colour)


def _image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def wall_image(decor: Decor, tint: np.ndarray, rng: np.random.Generator) -> Image.Image:
    """Returns a wall's texture from ceiling to floor, with a cornice, a rail and a skirting board."""
    pixels = _grain(decor.wall, tint, rng, (16, 16) if decor.tiled else (1, 32))
    pixels *= (1 - 0.5 * np.linspace(-0.45, 0.55, _SIZE) ** 2)[:, None, None]
    image = _image(pixels)
    for top, bottom in ((0, 4), (168, 170), (245, 255)):
        ImageDraw.Draw(image).rectangle((0, top, _SIZE, bottom), fill=FRAME_COLOUR)
    return image


def floor_image(decor: Decor, tint: np.ndarray, rng: np.random.Generator) -> Image.Image:
    """Returns a floor's texture, of tiles or boards."""
    rows, columns = (4, 4) if decor.tiled else (16, 2)
    pixels = _grain(decor.floor, tint, rng, (rows, columns)) * rng.normal(1, 0.02, (_SIZE, 1, 1))
    pixels[:: _SIZE // rows] *= 0.72
    pixels[:, :: _SIZE // columns] *= 0.72
    return _image(pixels)


def palette_image() -> Image.Image:
    """Returns a texture with a texel for each furniture colour (across) in each shade (down)."""
    return _image(np.array([ImageColor.getrgb(colour) for colour in COLOURS]) * np.array(SHADES)[:, None, None])
