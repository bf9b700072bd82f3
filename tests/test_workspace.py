"""The memory that is set aside on a GPU covers what fusion allocates there.

The GPU's code runs on host tensors, with its launches replaced by the worst result: nothing merges.
"""

import pytest
import torch
from torch.profiler import profile
from triton.runtime.jit import JITFunction

from tests.test_profile import SHIPPED
from vllm_tofu.kernels import gpu, kernel
from vllm_tofu.kernels.steps import finish
from vllm_tofu.methods.importance import Importance
from vllm_tofu.methods.series import Series
from vllm_tofu.profiles.format import load_profile
from vllm_tofu.rows import Encoded
from vllm_tofu.rule import Rule, Threshold
from vllm_tofu.worker.reduce import reduce
from vllm_tofu.worker.workspace import HOST_LIMIT, Workspace

TOKENS, WIDTH = 2**15, 576


def launch(program, *args, **kwargs):
    if program is gpu.gpu_kernels.rescale_rows:
        args[1].fill_(1)
    if program is gpu.gpu_kernels.scan_panel and args[-1] == 0:
        torch.arange(len(args[-2]), out=args[-2])


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("images", [1, 8])
def test_the_workspace_covers_the_peak(monkeypatch, images, weighted):
    monkeypatch.setattr(kernel, "_backend", lambda _: gpu)
    monkeypatch.setattr(JITFunction, "run", launch)
    importance = Importance(load_profile(SHIPPED).method, "cpu")
    rule = Rule("fixed", Threshold(0.9), profile="some" if weighted else None)
    layout = torch.arange(TOKENS // images) % 30 == 29
    with profile(profile_memory=True) as recorded:
        rows = [torch.ones(TOKENS // images, WIDTH, dtype=torch.bfloat16) for _ in range(images)]
        series = Series([Encoded(part, layout) for part in rows], rule)
        assert sum(len(image.rows) for image in finish(reduce([series], importance))[0]) == TOKENS
    events = [e for e in recorded.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    peak = torch.tensor([event.nbytes() for event in events]).cumsum(0).max()
    reserved = Workspace(WIDTH * 2, WIDTH * (4 if weighted else 2), WIDTH * 4, 0).bytes_for(TOKENS)
    assert reserved / 3 < peak <= reserved


def test_the_longest_series_follows_the_device_and_is_never_below_the_largest_item():
    workspace = Workspace(8192, 8192, 16384, step_tokens=8192)
    longest = workspace.longest_series(80 * 2**30, largest_item=3328)
    assert workspace.bytes_for(longest) == pytest.approx(0.02 * 80 * 2**30, rel=0.001)
    assert workspace.longest_series(80 * 2**30, largest_item=114_688) == 114_688
    assert workspace.longest_series(2**50, largest_item=3328) == HOST_LIMIT
