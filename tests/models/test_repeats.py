import pytest
import torch

from vllm_tofu.worker.encode import encoding_only
from vllm_tofu.worker.repeats import changed_blocks, changed_frames, first_equals


class Encoder(torch.nn.Module):
    def forward(self, pixels, mask=None, strategy=None):
        self.batch = len(pixels)
        features = pixels.flatten(1).double().cumsum(1)[:, ::1000]
        return features if mask is None else features * mask


def encoded(pixels, **options):
    """How many tiles the encoder saw, once its result is known to be unchanged."""
    encoder = Encoder()
    tiles = [list(tile) for tile in zip(pixels, *options.values(), strict=True)]
    with encoding_only(encoder, first_equals(tiles), {}):
        features = encoder(pixels, strategy="full", **options)
    count = encoder.batch
    assert torch.equal(features, encoder(pixels, **options))
    assert encoder.batch == len(pixels)
    return count


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32])
def test_only_exact_repeats_are_skipped(dtype):
    tiles = torch.randint(200, (3, 3, 64, 64), generator=torch.Generator().manual_seed(0)).to(dtype)
    assert encoded(tiles) == 3
    assert encoded(tiles[[0, 1, 0, 2, 1, 1]]) == 3
    near = tiles[[0, 0]]
    near[1, 0, 0, 1] += 1  # Between two sampled values.
    assert encoded(near) == 2


def test_a_tile_under_another_mask_is_no_repeat():
    assert encoded(torch.ones(3, 3, 64, 64), mask=torch.tensor([[1], [1], [0]])) == 2


def test_a_model_may_call_its_encoder_several_times():
    encoder, tiles = Encoder(), torch.rand(2, 3, 64, 64)[[0, 1, 1, 0, 0]]
    with encoding_only(encoder, [0, 1, 1, None, 0], {}):
        features = torch.cat([encoder(part) for part in tiles.split(2)])
    assert torch.equal(features, encoder(tiles).index_fill(0, torch.tensor([3]), 0))


def test_blocks_repeat_their_neighbours_and_the_frame_before():
    blocks = torch.zeros(3, 2, 3, 4)
    blocks[:, 0, 2] = 1
    blocks[2, 1, 1, 0] = 0.06  # Faint print, in one value of one block.
    assert changed_blocks(blocks, 0.05).nonzero().tolist() == [[0, 0, 0], [0, 0, 2], [2, 1, 1]]


def test_a_slow_drift_is_noticed_in_the_end():
    frames = torch.tensor([0.0, 1]) + 0.03 * torch.arange(6)[:, None]
    assert changed_frames(frames, 0.05).tolist() == [True, False] * 3
