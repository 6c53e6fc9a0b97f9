"""Drawing in layout units, which scale to any picture size."""

from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

from PIL import Image, ImageDraw, ImageFont

from habitat_sdb.drawing.typography import shaped, shaped_width

BACKGROUND = "#0f1319"
CARD = "#1b222c"
TEXT = "#f2f5f9"
MUTED = "#97a3b4"
AGENT = "#ffb020"
OTHER_AGENT = "#5ab8ff"
REFERENCE = "#3ddc97"
FAILURE = "#ff5d5d"
SHADOW = "#0b0e13d8"

Point = Sequence[float]


class Box(NamedTuple):
    """A rectangle in layout units."""

    left: float
    top: float
    width: float
    height: float

    def at(self, across: float, down: float) -> tuple[float, float]:
        return self.left + across, self.top + down


@cache
def _font(pixels: int) -> Any:
    return ImageFont.load_default(pixels)


@lru_cache(4096)
def _width(text: str, pixels: int) -> float:
    return _font(pixels).getlength(text) if text.isascii() else shaped_width(text, pixels)


@lru_cache(256)
def _mask(text: str, pixels: int) -> Image.Image:
    """Returns a mask of one line of text, whose middle is the middle of its letters. Frames repeat most of theirs."""
    if not text.isascii():
        return shaped(text, pixels)
    mask = Image.new("L", (int(_width(text, pixels)) + pixels, 2 * pixels))
    ImageDraw.Draw(mask).text((0, pixels), text, 255, _font(pixels), "lm")
    return mask


class Canvas:
    """A picture that is drawn on in layout units, each `scale` pixels long."""

    def __init__(self, image: Image.Image, scale: float) -> None:
        self.image = image
        self.scale = scale
        self._draw = ImageDraw.Draw(image, "RGBA")

    def copy(self) -> "Canvas":
        return Canvas(self.image.copy(), self.scale)

    def pixels(self, box: Box) -> tuple[int, int]:
        return round(box.width * self.scale), round(box.height * self.scale)

    def paste(self, picture: Image.Image, box: Box) -> None:
        self.image.paste(picture, (round(box.left * self.scale), round(box.top * self.scale)))

    def rectangle(self, box: Box, colour: str, radius: float = 8, outline: str | None = None) -> None:
        corners = self._scaled([box.at(0, 0), box.at(box.width, box.height)])
        left, top, right, bottom = (round(side) for corner in corners for side in corner)
        # Pillow raises an error for a radius near half of a side.
        most = max(min(right - left, bottom - top) // 2 - 1, 0)
        self._draw.rounded_rectangle(
            (left, top, right, bottom),
            min(round(radius * self.scale), most),
            colour,
            outline,
            max(round(self.scale), 1),
        )

    def disc(self, centre: Point, radius: float, colour: str | None, outline: str | None = None) -> None:
        corners = self._scaled([(centre[0] + reach, centre[1] + reach) for reach in (-radius, radius)])
        self._draw.ellipse(corners, colour, outline, max(round(2.5 * self.scale), 1))

    def line(self, points: Iterable[Point], colour: str, width: float) -> None:
        self._draw.line(self._scaled(points), colour, max(round(width * self.scale), 1), joint="curve")

    def polygon(self, points: Iterable[Point], colour: str) -> None:
        self._draw.polygon(self._scaled(points), colour)

    def text(self, at: Point, text: str, size: float, colour: str = TEXT, anchor: str = "lm") -> None:
        """Draws one line of text. `anchor` is "lm", "mm" or "rm", as in Pillow."""
        text = " ".join(text.split())
        pixels = max(round(size * self.scale), 1)
        x, y = self._scaled([at])[0]
        left = x - "lmr".index(anchor[0]) / 2 * _width(text, pixels)
        self._draw.bitmap((round(left), round(y - pixels)), _mask(text, pixels), colour)

    def text_width(self, text: str, size: float) -> float:
        pixels = max(round(size * self.scale), 1)
        return _width(text, pixels) / self.scale

    def label(self, at: Point, text: str, size: float, colour: str = TEXT, align: float = 0.5) -> None:
        """Draws text on a dark pill. `align` is the share of its width that lies left of `at`."""
        width = self.text_width(text, size) + size
        pill = Box(at[0] - align * width, at[1] - 0.8 * size, width, 1.6 * size)
        self.rectangle(pill, SHADOW, 0.5 * size)
        self.text((pill.left + width / 2, at[1]), text, size, colour, "mm")

    def badge(self, centre: Point, text: str, size: float, fill: str | None = None) -> None:
        """Draws a viewpoint's number: dark on `fill`, or else light on dark."""
        width = max(self.text_width(text, size) + 0.7 * size, 1.6 * size)
        pill = Box(centre[0] - width / 2, centre[1] - 0.8 * size, width, 1.6 * size)
        self.rectangle(pill, fill or SHADOW, 0.8 * size, TEXT)
        self.text(centre, text, size, BACKGROUND if fill else TEXT, "mm")

    def fitted_text(self, at: Point, text: str, width: float, largest: int, colour: str = TEXT) -> None:
        """Draws one line within `width`. It shrinks to half of `largest` if it must, and is then cut short."""
        text = text[: int(width)]
        size = max(min(largest, 0.98 * largest * width / max(self.text_width(text, largest), 1)), largest / 2)
        while len(text) > 4 and self.text_width(text, size) > width:
            text = f"{text[:-4]}..."
        self.text(at, text, size, colour)

    def paragraph(self, box: Box, text: str, largest: int) -> None:
        """Draws wrapped text at the largest size that fits. What does not fit even small ends in an ellipsis."""
        spacing = 1.25 if text.isascii() else 1.5
        for size in range(largest, 7, -1):
            room = int(box.height / (spacing * size))
            lines = self._wrapped(text, size, box.width, room + 1)
            if len(lines) <= room:
                break
        else:
            lines = [*lines[: room - 1], "..."]
        for number, line in enumerate(lines):
            self.text(box.at(0, spacing * size * (number + 0.5)), line, size)

    def _wrapped(self, text: str, size: int, width: float, most: int) -> list[str]:
        lines: list[str] = []
        # No letter is narrower than a unit, so the rest of a longer word could never be seen.
        for word in (whole[: int(width)] for whole in text.split()):
            if len(lines) == most:
                break
            if lines and self.text_width(f"{lines[-1]} {word}", size) <= width:
                lines[-1] += f" {word}"
            else:
                lines.append(word)
        return lines

    def _scaled(self, points: Iterable[Point]) -> list[tuple[float, float]]:
        return [(point[0] * self.scale, point[1] * self.scale) for point in points]
