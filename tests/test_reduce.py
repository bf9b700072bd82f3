"""Rules applied to images: layout rows, request scope, floors and baselines."""

import random
from dataclasses import replace

import pytest
import torch

from vllm_tofu.errors import Refusal
from vllm_tofu.frontend.rules import CAUTIOUS
from vllm_tofu.kernels.reference import fuse_reference
from vllm_tofu.kernels.steps import finish
from vllm_tofu.methods.series import Series
from vllm_tofu.rows import DROPPED, SKIPPED, Encoded
from vllm_tofu.rule import Budget, Keep, Rule, Threshold
from vllm_tofu.worker import reduce as stage


def rows(seed, count=100, noise=1.0):
    generator = torch.Generator().manual_seed(seed)
    centres = torch.randn(5, 32, generator=torch.Generator().manual_seed(0))
    spread = noise * torch.rand(count, 1, generator=generator)
    return centres.repeat(count // 5, 1) + spread * torch.randn(count, 32, generator=generator)


def reduce(rule, *images):
    return finish(stage.reduce([Series(list(images), rule)], None))[0]


def counts(images):
    return [len(image.rows) for image in images]


def test_request_scope_is_the_reference_on_all_rows():
    first, second = reduce(Rule("fixed", Threshold(0.8)), Encoded(rows(1)), Encoded(rows(2)))
    expected = fuse_reference(torch.cat([rows(1), rows(2)]), 0.8)
    torch.testing.assert_close(torch.cat([first.rows, second.rows]), expected.tokens)
    assert torch.equal(torch.cat([first.groups, second.groups]), expected.assignment)
    assert second.groups[second.kept].tolist() == list(range(len(first.rows), len(expected.tokens)))


def test_an_image_left_with_nothing_keeps_its_mean():
    first, second = reduce(Rule("fixed", Threshold(0.999)), Encoded(rows(1)), Encoded(rows(1)))
    torch.testing.assert_close(first.rows, fuse_reference(rows(1).repeat(2, 1), 0.999).tokens)
    torch.testing.assert_close(second.rows, rows(1).mean(0, keepdim=True))


@pytest.mark.parametrize("method", ["tofu", "random"])
def test_layout_rows_stay_in_order_and_count(method):
    layout = torch.arange(100) % 10 == 9
    tokens = rows(1).masked_fill(layout[:, None], 1.0)
    (reduced,) = reduce(Rule("keep", Keep(0.4), method=method), Encoded(tokens, layout))
    assert 38 <= len(reduced.rows) <= 40
    assert torch.equal(reduced.kept, reduced.kept.sort().values)
    assert torch.equal((reduced.rows == 1).all(1), layout[reduced.kept])
    assert layout[reduced.kept].sum() == 10


def test_only_the_compared_columns_decide_and_all_are_averaged():
    extra = 100 * torch.randn(100, 32, generator=torch.Generator().manual_seed(3))
    (reduced,) = reduce(
        Rule("fixed", Threshold(0.8)), Encoded(torch.cat([rows(1), extra], 1), None, 32)
    )
    assert torch.equal(reduced.groups, fuse_reference(rows(1), 0.8).assignment)
    torch.testing.assert_close(reduced.rows[0, 32:], extra[reduced.groups == 0].mean(0))


def test_the_cautious_rule_keeps_half():
    (varied,) = reduce(CAUTIOUS, Encoded(rows(1)))
    assert (varied.tau, len(varied.rows) > 50) == (0.975, True)
    (uniform,) = reduce(CAUTIOUS, Encoded(rows(1, noise=0.1)))
    assert uniform.tau > 0.975
    assert 50 <= len(uniform.rows) <= 53


@pytest.mark.parametrize(
    "rule", [Rule("fixed", Threshold(0.5), 0.3), Rule("budget", Budget(1), 0.3)]
)
def test_min_keep_holds_for_each_image(rule):
    images = reduce(rule, Encoded(rows(1)), Encoded(rows(2, noise=0.3)))
    assert 30 <= min(len(image.rows) for image in images) <= 32


def test_a_target_out_of_reach_says_the_smallest_count():
    with pytest.raises(Refusal, match=r"tofu_budget cannot be met.* smallest count reached is 7"):
        reduce(Rule("budget", Budget(2)), Encoded(torch.eye(7)))


def test_a_baseline_meets_a_target_exactly_across_images():
    images = reduce(
        Rule("keep", Keep(0.29), method="random"), Encoded(rows(1, 35)), Encoded(rows(2, 65))
    )
    assert [len(image.rows) for image in images] == [10, 19]
    assert torch.equal(images[1].rows, rows(2, 65)[images[1].kept])


@pytest.mark.parametrize("method", ["tofu", "random"])
@pytest.mark.parametrize(("distinct", "copies"), [(1, 48), (5, 16), (15, 16)])
def test_equal_rows_keep_the_floor_and_no_more(distinct, copies, method):
    tokens = rows(1)[:distinct].repeat(copies, 1)
    (image,) = reduce(replace(CAUTIOUS, method=method), Encoded(tokens))
    assert len(image.rows) == distinct * copies // 2
    torch.testing.assert_close(image.rows, tokens[image.kept])
    # What comes back is spread over the image, and not all at its start.
    assert image.kept.diff().max() <= 8 and image.kept[-1] > 0.9 * len(tokens)


@pytest.mark.parametrize("noise", [0, 1e-3])
def test_a_repeated_image_gets_its_floor_and_the_target_holds(noise):
    twin = rows(1) + noise * rows(9)
    images = map(Encoded, [rows(1), rows(2), rows(3), twin])
    kept = counts(reduce(Rule("keep", Keep(0.5), min_keep=0.1), *images))
    assert kept[3] == 10
    assert 190 <= sum(kept) <= 200


def test_a_floor_gives_back_the_rows_that_fit_worst():
    first = torch.eye(50, 64)
    second = first.index_add(0, torch.tensor([7, 30]), torch.full((2, 64), 0.02))
    rule = Rule("fixed", Threshold(0.9), min_keep=0.04)
    whole, repeat = reduce(rule, Encoded(first), Encoded(second))
    assert (len(whole.rows), repeat.kept.tolist(), repeat.tau) == (50, [7, 30], 0.9)


@pytest.mark.parametrize("seed", range(20))
def test_floors_hold_with_ties_and_layout(seed):
    chance = random.Random(seed)
    images = []
    for _ in range(chance.randint(1, 4)):
        tokens = rows(chance.randint(1, 2))[: chance.choice([1, 7, 50])].repeat(
            chance.randint(2, 5), 1
        )
        images.append(Encoded(tokens, torch.arange(len(tokens)) % 9 == 8))
    min_keep, sizes = chance.choice([0, 0.1, 0.6]), [image.tokens for image in images]
    results = reduce(replace(CAUTIOUS, min_keep=min_keep), *images)
    assert sum(counts(results)) >= sum(sizes) / 2
    for image, result, size in zip(images, results, sizes, strict=True):
        assert size >= len(result.rows) == len(result.kept.unique()) >= min_keep * size
        assert torch.equal(result.groups == DROPPED, image.layout)


def test_rows_go_back_to_the_places_that_they_came_from():
    chosen = torch.arange(200) % 4 < 2
    (whole,) = reduce(Rule("fixed", Threshold(0.8)), Encoded(rows(1)))
    (part,) = reduce(Rule("fixed", Threshold(0.8)), Encoded(rows(1), chosen=chosen))
    assert torch.equal(part.kept, chosen.nonzero()[whole.kept, 0])
    assert torch.equal(part.groups == SKIPPED, ~chosen)
    assert (part.tokens_encoded, whole.tokens_encoded) == (100, 100)


def test_a_baseline_stays_within_its_target_beside_a_tiny_image():
    images = [Encoded(rows(1)), Encoded(rows(2)[:2]), Encoded(rows(3))]
    assert counts(reduce(Rule("budget", Budget(4), method="random"), *images)) == [1, 1, 2]
    with pytest.raises(Refusal, match="smallest count reached is 3"):
        reduce(Rule("budget", Budget(1), method="random"), *images)
