"""Finds out in a worker, with test pictures, what the encoder of an unknown model does."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Literal, get_args

import torch
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, normalize
from vllm.multimodal.inputs import MultiModalFeatureSpec

from vllm_tofu.errors import TofuError
from vllm_tofu.integration.specimens import LARGE, SMALL, Specimens, picture
from vllm_tofu.models.generic import VISUAL, Generic, Geometry, Traits
from vllm_tofu.models.item import Item
from vllm_tofu.models.tiles import is_mosaic
from vllm_tofu.worker.encode import Tower, encoding_only
from vllm_tofu.worker.replacing import replacing

logger = logging.getLogger("vllm.tofu")

UNCHANGED = 0.1
"""Of a row's length: more than rounding, and far less than another picture does."""
CONSTANT = 1e-4
"""The same, where both passes have one shape, and so round alike."""
SPOT = (0.62, 0.12, 0.88, 0.38)
"""Left, top, right and bottom. It is off both diagonals' middles, so a transposition shows."""


class Survey:
    def __init__(self, tower: Tower, adapter: Generic, specimens: Specimens) -> None:
        self._tower, self._adapter, self._specimens = tower, adapter, specimens
        self._findings: list[str] = []

    @torch.inference_mode()
    def run(self) -> Traits:
        """Leaves the adapter with what was found. A modality that fails is left out."""
        allowed = self._specimens.processor.info.allowed_mm_limits
        pairs: dict[str, list[tuple[Item, Tensor]]] = {}
        for modality in (name for name in VISUAL if allowed.get(name)):
            with self._trying(f"{modality} is not fused"):
                size = SMALL if modality == "video" else LARGE
                pair = [self._encode(modality, picture(size, seed)) for seed in (0, 1)]
                if len({rows.shape[1] for each in (pair, *pairs.values()) for _, rows in each}) > 1:
                    raise TofuError("its rows are not as wide as a picture's")
                pairs[modality] = pair
        traits = Traits()
        if pairs:
            (first, rows), _ = next(iter(pairs.values()))
            traits = Traits(tuple(pairs), rows.shape[1])
            self._find_layout([(a, b) for (_, a), (_, b) in pairs.values()])
            with self._trying("nothing is skipped"):
                traits = replace(traits, geometry=self._geometry(traits, first, rows))
                traits = replace(traits, thumbnail=self._thumbnail(traits, first))
            if "image_grid_thw" in first.data and self._adapter.model_config.uses_mrope:
                with self._trying("a picture is taken to need a position for each row"):
                    traits = self._with_grid_positions(traits)
            traits = replace(traits, tile_encoder=self._tile_encoder(pairs))
        self._adapter.learn(traits := replace(traits, findings=tuple(self._findings)))
        return traits

    @contextmanager
    def _trying(self, otherwise: str) -> Iterator[None]:
        """Unknown code can fail in any way, and that only means that nothing is confirmed."""
        try:
            yield
        except Exception as error:
            logger.debug("tofu: %s", otherwise, exc_info=error)
            self._findings.append(f"{otherwise}: {str(error) or type(error).__name__:.200}")

    def _item(self, modality: str, shown: Image.Image) -> Item:
        owners = self._tower.model, self._adapter.model_config.hf_text_config
        if any(getattr(owner, "mm_prefix_span_leading_pad_modulus", 0) for owner in owners):
            raise TofuError("it is padded by its place in the prompt, which fusion changes")
        slots = self._specimens.render(modality, shown).slots
        if len(slots) != 1:
            raise TofuError("it does not become one run of rows in the prompt")
        return slots[0].item

    def _encode(self, modality: str, shown: Image.Image) -> tuple[Item, Tensor]:
        item = self._item(modality, shown)
        (rows,) = self._tower.embed([item])
        if rows.ndim != 2 or len(rows) != item.tokens:
            raise TofuError(f"it has {item.tokens} placeholders, and rows of {tuple(rows.shape)}")
        return item, rows.float()

    def _find_layout(self, pairs: list[tuple[Tensor, Tensor]]) -> None:
        """Newlines and separators are the rows that do not depend on the picture."""
        constant = torch.cat([a[_change(a, b) < CONSTANT] for a, b in pairs])
        if len(constant):
            self._adapter.layout_rows = normalize(constant.unique(dim=0))
        self._findings.append(f"{'some' if len(constant) else 'no'} rows are layout")

    def _geometry(self, traits: Traits, item: Item, rows: Tensor) -> Geometry:
        """The one under which a spot changes the rows that stand for its pixels."""
        shown = picture(LARGE, 0)
        left, top, right, bottom = (round(at * LARGE[n % 2]) for n, at in enumerate(SPOT))
        shown.paste(ImageOps.invert(shown.crop((left, top, right, bottom))), (left, top))
        spotted, spotted_rows = self._encode(item.modality, shown)
        by_change = _change(rows, spotted_rows).argsort(descending=True).cpu()
        for geometry in get_args(Geometry):
            self._adapter.learn(replace(traits, geometry=geometry))
            try:
                expected = self._rows_that_differ(item, spotted)
            except Exception:  # Its fields and its config are another family's.
                continue
            most = by_change[: len(expected) // 2]
            if 0 < len(most) < item.tokens / 6 and torch.isin(most, expected).float().mean() > 0.6:
                return geometry
        raise TofuError("which pixels a row stands for is unknown")

    def _thumbnail(self, traits: Traits, item: Item) -> Literal[0, -1] | None:
        """A page's tiles are too alike to show this, so it is settled here."""
        for place in (0, -1):
            self._adapter.learn(replace(traits, thumbnail=place))
            if is_mosaic(self._adapter.tiles(item)):
                return place
        return None

    def _with_grid_positions(self, traits: Traits) -> Traits:
        prompt = self._specimens.render("image", picture(SMALL, 0))
        (slot,), ((modality, _, place),) = prompt.slots, prompt.places
        self._adapter.learn(traits := replace(traits, positions_by_grid=True))
        feature = MultiModalFeatureSpec(slot.item.data, modality, slot.hash, place)
        positions, _ = self._tower.model.get_mrope_input_positions(  # type: ignore[operator]
            prompt.data["prompt_token_ids"], [feature]
        )
        text = prompt.length - slot.item.tokens
        if int(positions.max()) + 1 != text + self._adapter.positions_taken(slot.item):
            raise TofuError("its grid does not tell")
        return traits

    def _rows_that_differ(self, item: Item, other: Item) -> Tensor:
        rows = [torch.arange(0)]
        for a, b in zip(self._adapter.tiles(item), self._adapter.tiles(other), strict=True):
            height, width = a.grid.shape
            change = (a.pixels.float() - b.pixels.float()).abs()
            cells = adaptive_avg_pool2d(change, (height, width)).mean(0)
            rows.append(a.grid[cells > 0.05 * (a.pixels.max().float() - a.pixels.min().float())])
        return torch.cat(rows)

    def _tile_encoder(self, pairs: dict[str, list[tuple[Item, Tensor]]]) -> str | None:
        with self._trying("pictures are encoded whole"):
            names = set()
            for modality, ((large, rows), _) in pairs.items():
                small, small_rows = self._encode(modality, picture(SMALL, 1))
                names.add(self._independent([large, small], torch.cat([rows, small_rows])))
            (name,) = names
            self._findings.append(f"{name} encodes tiles independently")
            return name
        return None

    def _independent(self, items: list[Item], rows: Tensor) -> str:
        """The module that gives the same rows for the first tile alone, and for the rest alone."""
        pixels = [item.pixels for item in items if item.pixels is not None and item.pixels.ndim > 2]
        shapes = {tuple(part.shape[-3:]) for part in pixels}
        if len(pixels) < len(items) or len(shapes) != 1 or (shape := shapes.pop())[0] != 3:
            raise TofuError("they are not tiles of one size")
        counts = [part.shape[:-3].numel() for part in pixels]
        each = len(rows) // sum(counts)
        if [count * each for count in counts] != [item.tokens for item in items]:
            raise TofuError("their tiles do not have equally many rows")
        name = self._module_for_tiles(items[-1], shape)
        for wanted in range(1), range(1, sum(counts)):
            sources = [n if n in wanted else None for n in range(sum(counts))]
            with encoding_only(self._tower.model.get_submodule(name), sources, {}):
                found = torch.cat(self._tower.embed(items)).float()
            changed = (_change(rows, found) > UNCHANGED).view(-1, each).any(1)
            if changed.tolist() != [source is None for source in sources]:
                raise TofuError("one tile changes another's rows")
        return name

    def _module_for_tiles(self, item: Item, shape: tuple[int, ...]) -> str:
        """The outermost that maps [T, 3, h, w] pixels, and nothing else, to [T, ...] features."""
        model, names = self._tower.model, []

        def noting(
            name: str, forward: Callable[..., object], *args: object, **kwargs: object
        ) -> object:
            output = forward(*args, **kwargs)
            given = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
            fits = len(given) == 1 and given[0].shape[1:] == shape
            if fits and isinstance(output, Tensor) and len(output) == len(given[0]):
                names.append(name)
            return output

        # Modules that vLLM can compile call no hooks.
        with ExitStack() as stack:
            for name, module in model.named_modules():
                if name and name.count(".") < 2 and _has_layers(module):
                    noted = partial(noting, name, module.forward)
                    stack.enter_context(replacing(module, "forward", noted))
            self._tower.embed([item])
        if not names:
            raise TofuError("no module takes the tiles alone")
        return names[-1]


def _has_layers(module: nn.Module) -> bool:
    """Leaving a tile out of the patch embedding alone would save nothing."""
    return any(isinstance(part, nn.ModuleList) for part in module.modules())


def _change(rows: Tensor, others: Tensor) -> Tensor:
    """[M], as a share of the rows' usual length."""
    return (rows - others).norm(dim=1) / rows.norm(dim=1).median()
