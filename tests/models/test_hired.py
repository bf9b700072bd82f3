import pytest
import torch
from vllm_tofu.methods import hired

from vllm_tofu.fusion.hired import THUMBNAIL, Partitions, choose
from vllm_tofu.models.tiles import ClassAttention, Tile, cut, grid


def partitions(sizes, content, seed=0):
    """`sizes` starts with the thumbnail's. The tiles' rows are interleaved, as in a mosaic."""
    generator = torch.Generator().manual_seed(seed)
    tile = torch.arange(THUMBNAIL, len(sizes) - 1).repeat_interleave(torch.tensor(sizes))
    tile = tile[torch.randperm(len(tile), generator=generator)]
    return Partitions(torch.rand(len(tile), generator=generator), tile, torch.tensor(content))


def budgets(parts, count):
    chosen = parts.tile[choose(parts, count)]
    return (chosen - THUMBNAIL).bincount(minlength=len(parts.content) + 1).tolist()


def test_half_goes_to_the_thumbnail_and_the_rest_by_content():
    assert budgets(partitions([576] * 5, [0.32, 0.08, 0.58, 0.02]), 100) == [50, 16, 4, 29, 1]


def test_what_a_full_partition_cannot_take_goes_to_the_others():
    assert budgets(partitions([10, 10, 100], [0.9, 0.1]), 60) == [10, 10, 40]
    assert budgets(partitions([100, 5, 5], [0.5, 0.5]), 60) == [50, 5, 5]


@pytest.mark.parametrize("count", [1, 2, 37, 149, 150])
@pytest.mark.parametrize("thumbnail", [0, 40])
def test_each_partition_keeps_its_most_important_rows(count, thumbnail):
    parts = partitions([thumbnail, 70 - thumbnail, 50, 30], [0.2, 0.0, 0.5], seed=count)
    kept = torch.zeros(150, dtype=torch.bool).index_fill(0, choose(parts, count), True)
    assert kept.sum() == count
    for tile in parts.tile.unique():
        own = parts.tile == tile
        by_importance = kept[own][parts.importance[own].argsort()].tolist()
        assert by_importance == sorted(by_importance)


def test_attention_moves_from_patches_to_rows_and_from_the_thumbnail_to_tiles():
    # A thumbnail, then two tiles side by side, of 2 × 2 rows from 4 × 4 patches. The mosaic's
    # first column is padding, and a newline ends its lines.
    mosaic = torch.tensor([[-1, 4, 5, 6], [-1, 8, 9, 10]])
    pixels = torch.zeros(3, 3, 8, 8)
    tiles = [Tile(pixels[0], grid(0, 2, 2)), *cut(pixels[1:], mosaic, columns=2)]
    seen = ClassAttention(torch.zeros(3, 4, 4), torch.zeros(3, 4, 4))
    seen.first[0] = torch.tensor([1.0, 2, 3, 4])
    seen.last[2, 3, 0] = seen.last[0, 0, 3] = 1

    parts = hired.partitions(tiles, seen)

    assert parts.tile.tolist() == [THUMBNAIL] * 4 + [1, 2, 2, 1, 2, 2]
    assert parts.importance.nonzero()[:, 0].tolist() == [1, 8]
    assert parts.content.tolist() == [0, 4 * 1, 4 * (2 + 3 + 4)]
