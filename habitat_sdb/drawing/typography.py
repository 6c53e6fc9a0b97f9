"""Fonts for every script of the benchmarks. Matplotlib shapes them: Pillow can only with a system library."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

# Each font beside the characters that need it.
FONTS = {
    Path(__file__).with_name("fonts") / "NotoSansDevanagari-Regular.ttf": "[\u0900-\u097f]",
    Path(__file__).with_name("fonts") / "NotoSansTelugu-Regular.ttf": "[\u0c00-\u0c7f]",
}


@cache
def families() -> list[str]:
    """Registers our fonts with Matplotlib, and returns the families in the order in which they are tried."""
    from matplotlib import font_manager

    for path in FONTS:
        font_manager.fontManager.addfont(path)
    return ["DejaVu Sans", *(font_manager.FontProperties(fname=path).get_name() for path in FONTS)]


def _font(pixels: int) -> Any:
    from matplotlib.font_manager import FontProperties

    return FontProperties(family=families(), size=pixels)


def shaped_width(text: str, pixels: int) -> float:
    """Returns the width in pixels of one line of text."""
    from matplotlib.backends.backend_agg import RendererAgg

    return RendererAgg(1, 1, 72).get_text_width_height_descent(text, _font(pixels), False)[0]


def shaped(text: str, pixels: int) -> Image.Image:
    """Returns a mask of one line of text, whose middle is the middle of its letters."""
    from matplotlib.backends.backend_agg import RendererAgg

    renderer = RendererAgg(int(shaped_width(text, pixels)) + pixels, 2 * pixels, 72)
    renderer.draw_text(renderer.new_gc(), 0, round(1.35 * pixels), text, _font(pixels), 0)
    return Image.fromarray(np.asarray(renderer.buffer_rgba())[..., 3].copy())
