"""Draws what became of each patch of an image, under several settings side by side."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from torch import Tensor
from torch.nn.functional import interpolate

from vllm_tofu.errors import TofuError
from vllm_tofu.measure.setting import Setting
from vllm_tofu.models.tiles import Tile
from vllm_tofu.rows import SKIPPED, Reduced

if TYPE_CHECKING:
    from vllm_tofu.integration.offline import Offline
    from vllm_tofu.integration.prompts import RenderedPrompt

GAP = 0.04
"""Between tiles, as a share of a tile's width."""
PANEL_INCHES = 4
MAX_TILE_PIXELS = 512
TINT, DROPPED, NOT_ENCODED = 0.6, (0.1, 0.1, 0.1, 0.85), (0.45, 0.55, 0.75, 0.75)
THINNED = (0.2, 0.65, 0.5, 0.6)


@dataclass
class Inspected:
    name: str
    tiles: list[Tile]
    results: dict[str, Reduced] = field(default_factory=dict)
    """By setting."""
    group_sizes: dict[str, Tensor] = field(default_factory=dict)
    """By setting. Under `scope="request"`, they count members in the other images too."""


def inspect(
    engine: "Offline",
    prompt: "RenderedPrompt",
    names: list[str],
    settings: Iterable[tuple[str, Setting]],
) -> list[Inspected]:
    images = [
        Inspected(name, engine.adapter.tiles(slot.item))
        for name, slot in zip(names, prompt.slots, strict=True)
    ]
    for text, setting in settings:
        # Stock's path reports nothing, and gives what τ = 1 gives.
        results = engine.reduce(prompt, **setting).images or engine.reduce(prompt, tau=1).images
        scope = setting.get("scope", engine.config.scope)
        shared = scope == "request" and setting.get("method", "tofu") == "tofu"
        for image, result in zip(images, results, strict=True):
            groups = torch.cat([other.groups for other in (results if shared else [result])])
            image.results[text], image.group_sizes[text] = result, groups[groups >= 0].bincount()
    return images


def check_output(path: Path, inputs: list[Path]) -> None:
    """Before the model is loaded."""
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise TofuError(f"{path}: the name must end in a picture format, such as .png or .svg")
    if path.resolve() in map(Path.resolve, inputs):
        raise TofuError(f"{path} is one of the images, and would be overwritten")
    path.parent.mkdir(parents=True, exist_ok=True)


def draw(images: list[Inspected], path: Path) -> None:
    """One row for each image, and one column for each setting."""
    places = [_places(image.tiles) for image in images]
    heights = [PANEL_INCHES * _aspect(boxes) + 0.55 for boxes in places]
    columns = len(images[0].results)
    figure = Figure((PANEL_INCHES * max(columns, 2), sum(heights) + 0.4), layout="constrained")
    grid = figure.subplots(len(images), columns, squeeze=False, height_ratios=heights)
    for row, image, boxes in zip(grid, images, places, strict=True):
        pictures = _pictures(image.tiles)
        for axes, setting in zip(row, image.results, strict=True):
            _draw_panel(axes, image, setting, pictures, boxes)
    key = [
        Patch(facecolor="white", edgecolor="grey", label="clear: stays as it is"),
        Patch(facecolor="tab:orange", alpha=TINT, label="one colour: fused into one token"),
        Line2D([], [], color="black", marker=".", linestyle="", label="where that token stands"),
    ]
    results = [result for image in images for result in image.results.values()]
    if any(result.work is not None and result.work.min() < 1 for result in results):
        key.append(Patch(facecolor=THINNED, label="green: plain, and thinned"))
    if any(SKIPPED in result.groups for result in results):
        key.append(Patch(facecolor=NOT_ENCODED, label="veiled: not encoded"))
    figure.legend(handles=key, loc="outside lower center", ncols=len(key), frameon=False)
    figure.savefig(path, dpi=120, bbox_inches="tight")


Box = tuple[float, float, float, float]
"""Left, right, bottom and top, as `imshow` takes them."""


def _draw_panel(
    axes: Axes, image: Inspected, setting: str, pictures: list[np.ndarray], boxes: list[Box]
) -> None:
    result, sizes = image.results[setting], image.group_sizes[setting]
    colours = overlay(result.groups, sizes, result.work)
    fused = (result.groups >= 0) & (sizes[result.groups.clamp(min=0)] > 1)
    marked = fused & torch.zeros_like(fused).index_fill(0, result.kept, True)
    for tile, picture, box in zip(image.tiles, pictures, boxes, strict=True):
        left, right, bottom, top = box
        shown = tile.grid >= 0
        axes.imshow(picture, extent=box)
        cells = (colours[tile.grid] * shown[..., None]).numpy()
        axes.imshow(cells, extent=box, interpolation="nearest")
        down, across = ((marked[tile.grid] & shown).nonzero() + 0.5).T
        down, across = down / tile.grid.shape[0], across / tile.grid.shape[1]
        axes.plot(left + across * (right - left), top + down * (bottom - top), "k.", markersize=2.5)
    axes.set(xlim=(0, max(box[1] for box in boxes)), ylim=(max(box[2] for box in boxes), 0))
    axes.set_axis_off()
    axes.set_title(f"{image.name}, {setting}\n{summary(result)}", fontsize=10, parse_math=False)


def summary(result: Reduced) -> str:
    before, after = len(result.groups), len(result.rows)
    at_tau = "" if result.tau is None else f" at τ = {result.tau:.4g}"
    encoded = "" if result.encoder_work == 1 else f", encoder {result.encoder_work:.0%}"
    return f"{before} → {after} tokens ({after / before:.0%}){at_tau}{encoded}"


def overlay(groups: Tensor, sizes: Tensor, work: Tensor | None = None) -> Tensor:
    """An RGBA colour for each input row: none if it stays alone, else its group's."""
    # Steps of the golden ratio keep groups with neighbouring numbers apart in hue.
    colours = torch.from_numpy(colormaps["hsv"](groups.numpy() * 0.618034 % 1))
    colours[:, 3] = TINT * (sizes[groups.clamp(min=0)] > 1)
    if work is not None:
        thinned = (colours[:, 3] == 0) & (work < 1)
        colours[thinned] = colours.new_tensor(THINNED)
        colours[thinned, 3] *= 1 - work[thinned]
    colours[groups < 0] = colours.new_tensor(DROPPED)
    colours[groups == SKIPPED] = colours.new_tensor(NOT_ENCODED)
    return colours


def _places(tiles: list[Tile]) -> list[Box]:
    """The mosaic, and to its right the pictures that show the whole, such as a thumbnail."""
    free_column = max((tile.place[1] + 1 for tile in tiles if tile.place), default=0)
    boxes, wholes = [], 0
    for tile in tiles:
        row, column = tile.place or (wholes, free_column + 2 * GAP * bool(free_column))
        wholes += not tile.place
        height = tile.pixels.shape[1] / tile.pixels.shape[2]
        left, top = column * (1 + GAP), row * (height + GAP)
        boxes.append((left, left + 1, top + height, top))
    return boxes


def _aspect(boxes: list[Box]) -> float:
    return min(max(box[2] for box in boxes) / max(box[1] for box in boxes), 2)


def _pictures(tiles: list[Tile]) -> list[np.ndarray]:
    """Processors normalise each channel in their own way: stretch them back to 0 to 1."""
    scale = min(MAX_TILE_PIXELS / max(tiles[0].pixels.shape), 1)
    pixels = torch.stack([tile.pixels for tile in tiles]).float()
    pixels = interpolate(pixels, scale_factor=scale, mode="area").permute(0, 2, 3, 1)
    low, high = pixels.flatten(0, 2).aminmax(dim=0)
    return list(((pixels - low) / (high - low)).nan_to_num(0.5).numpy())
