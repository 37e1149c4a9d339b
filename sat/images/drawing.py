"""Draws the synthetic pictures of the source `generated-images`: a coloured shape among hills, under a sky."""

import colorsys
import math
from dataclasses import dataclass
from random import Random
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image

SHAPES = ("circle", "diamond", "square", "triangle")

# The RGB colours of the top of the sky, the horizon and the nearest hill: at noon, dusk, morning and in autumn.
_PALETTES = np.array(
    [
        [(58, 122, 205), (205, 230, 245), (62, 128, 52)],
        [(72, 84, 158), (252, 190, 132), (52, 78, 58)],
        [(112, 164, 216), (250, 232, 200), (104, 146, 62)],
        [(84, 140, 190), (226, 228, 222), (164, 122, 54)],
    ],
    np.float32,
)
# For each polygon: its sides' outward normals, in degrees clockwise from the right, and their distance from its centre.
_SIDES = {
    "diamond": ((30, 150, 210, 330), 0.62),
    "square": ((0, 90, 180, 270), 0.86),
    "triangle": ((90, 210, 330), 0.64),
}
_HILLS = 3
# The most by which a hill's outline departs from its mean height.
_RELIEF = 0.08


def draw_scene(number: int, shape: str, side: int) -> "Image":
    """Return a square RGB picture of `shape`. `number` seeds everything else, and `side` only sets the resolution."""
    from PIL import Image

    centres = (np.arange(side, dtype=np.float32) + 0.5) / side
    rng, canvas = Random(number), _Canvas(np.empty((3, side, side), np.float32), centres[None], centres[:, None], side)
    first, second = (_PALETTES[int(rng.random() * len(_PALETTES))] for _ in range(2))
    zenith, haze, grass = _blend(first, second, np.float32(rng.uniform(0, 0.4)))[:, :, None, None]
    horizon = rng.uniform(0.42, 0.58)
    _draw_sky(canvas, rng, zenith, haze, horizon)
    for hill in range(_HILLS):
        colour = _blend(_blend(haze, zenith, np.float32(0.35)), grass, np.float32((hill + 1.2) / (_HILLS + 0.2)))
        _draw_hill(canvas, rng, colour, horizon + 0.11 * hill)
    _draw_shape(canvas, rng, shape)
    return Image.merge("RGB", [Image.fromarray(plane.clip(0, 255).astype(np.uint8)) for plane in canvas.planes])


@dataclass
class _Canvas:
    """A picture being painted: `planes` is [3, height, width], and `x` and `y` run from 0 to 1, rightward and down."""

    planes: np.ndarray
    x: np.ndarray
    y: np.ndarray
    side: int

    def region(self, top: float, bottom: float, left: float = 0, right: float = 1) -> "_Canvas":
        """Return a view of a rectangle of the canvas, so that painting does not have to touch the rest."""
        ends = [max(0, round(end * self.side)) for end in (top, bottom, left, right)]
        rows, columns = slice(*ends[:2]), slice(*ends[2:])
        return _Canvas(self.planes[:, rows, columns], self.x[:, columns], self.y[rows], self.side)

    def paint(self, colour: np.ndarray, cover: np.ndarray) -> None:
        """Blend `colour` into the canvas, with the opacity `cover`, [height, width]."""
        for plane, level in zip(self.planes, colour, strict=True):
            plane += (level - plane) * cover

    def fill(self, colour: np.ndarray, depth: np.ndarray) -> None:
        """Paint where the signed distance `depth` is above 0, with an anti-aliased edge one pixel wide."""
        self.paint(colour, (depth * self.side + 0.5).clip(0, 1))

    def blob(self, x: float, y: float, across: float, down: float) -> np.ndarray:
        """Return a Gaussian that is 1 at (x, y), as [height, width]. It is clamped to avoid slow denormal floats."""
        offsets = ((self.x - x) / across, (self.y - y) / down)
        wide, tall = (np.exp(-np.minimum(offset**2, 20)) for offset in offsets)
        return wide * tall


def _blend(start: np.ndarray, end: np.ndarray, weight: np.ndarray | np.float32) -> np.ndarray:
    return start + (end - start) * weight


def _draw_sky(canvas: _Canvas, rng: Random, zenith: np.ndarray, haze: np.ndarray, horizon: float) -> None:
    canvas.planes[:] = _blend(zenith, haze, (canvas.y / horizon).clip(0, 1))
    canvas = canvas.region(0, horizon + _RELIEF)
    light = 0.55 * canvas.blob(rng.uniform(0.05, 0.4), rng.uniform(0.1, 0.3), 0.2, 0.2)
    for _ in range(4):
        light += 0.5 * canvas.blob(rng.random(), rng.uniform(0.05, 0.36), rng.uniform(0.08, 0.2), 0.03)
    canvas.paint(np.array([255, 250, 238], np.float32)[:, None, None], light.clip(0, 0.9))


def _draw_hill(canvas: _Canvas, rng: Random, colour: np.ndarray, level: float) -> None:
    canvas = canvas.region(level - _RELIEF, 1)
    waves = (0.045 / n**1.5 * np.sin(canvas.x * n * rng.uniform(4, 7) + rng.uniform(0, math.tau)) for n in (1, 2, 4))
    depth = canvas.y - (level + sum(waves))
    canvas.fill(colour * (1.06 - 0.9 * depth), depth)


def _draw_shape(canvas: _Canvas, rng: Random, shape: str) -> None:
    radius, middle, ground = rng.uniform(0.18, 0.25), rng.uniform(0.35, 0.65), rng.uniform(0.78, 0.88)
    hue = rng.uniform(-0.07, 0.14) % 1  # from crimson to yellow, which the land and the sky are not
    colour = 255 * np.array(colorsys.hsv_to_rgb(hue, rng.uniform(0.65, 0.85), 0.88), np.float32)[:, None, None]
    angles, reach = _SIDES.get(shape, ((90,), 1.0))
    normals = [(math.cos(angle), math.sin(angle)) for angle in map(math.radians, angles)]
    foot = reach / max(down for _, down in normals)
    canvas.planes *= 1 - 0.55 * canvas.blob(middle + 0.3 * radius, ground, radius, 0.03)
    canvas = canvas.region(ground - 2.6 * radius, ground + 0.02, middle - 1.2 * radius, middle + 1.2 * radius)
    x, y = (canvas.x - middle) / radius, (canvas.y - ground) / radius + foot
    outward = np.hypot(x, y) if shape == "circle" else np.max([x * a + y * b for a, b in normals], axis=0)
    shine = canvas.blob(middle - 0.35 * radius, ground - (foot + 0.35) * radius, 0.6 * radius, 0.6 * radius)
    canvas.fill(colour * (0.88 - 0.12 * x - 0.14 * y) + 55 * shine, (reach - outward) * radius)
