"""Host tensors that pose as a GPU's. They count the waits that a GPU would cause, and refuse the
mixes of host and device that it would refuse. Launches are replaced, so results mean nothing."""

import traceback
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.jit import JITFunction

from vllm_tofu.kernels import gpu_kernels

GPU = torch.device("cuda", 0)
READ_BY_THE_HOST = {"item", "tolist", "numpy", "equal", "__bool__", "__int__", "__float__"}
READ_BY_THE_HOST |= {"__index__", "__contains__", "allclose"}
SIZED_BY_VALUES = {"nonzero", "unique", "unique_consecutive", "bincount", "masked_select", "isin"}
SIZED_BY_VALUES |= {"repeat_interleave"}
PROPERTIES = {"device": GPU, "is_cuda": True, "is_cpu": False}


def is_marked(value):
    return getattr(value, "on_gpu", False)


def marked(tensor):
    tensor.on_gpu = True
    return tensor


class SimulatedGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.waits = []
        """Where each was."""

    def wait(self):
        frames = [frame for frame in traceback.extract_stack() if "vllm_tofu" in frame.filename]
        self.waits.append(" ".join(frame.name for frame in frames[-3:]))

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        on_gpu = any(map(is_marked, tensors))
        if name == "__get__" and on_gpu and function.__self__.__name__ in PROPERTIES:
            return PROPERTIES[function.__self__.__name__]
        if name == "pin_memory":
            return args[0]
        if name in ("to", "cpu"):
            return self._move(name, *args, **kwargs)
        if made_there := str(kwargs.get("device")).startswith("cuda"):
            del kwargs["device"]
        if self._waits(name, args, on_gpu, made_there):
            self.wait()
        elif on_gpu and any(part.ndim and not is_marked(part) for part in tensors):
            raise RuntimeError(f"{name} got tensors of both the host and the device")
        result = function(*args, **kwargs)
        if "empty" in name and result.is_floating_point():
            result.fill_(torch.nan)  # Or a test would pass or fail by what the memory held.
        if on_gpu or made_there:
            tree_map_only(Tensor, marked, [*result] if isinstance(result, tuple) else result)
        return result

    def _waits(self, name, args, on_gpu, made_there):
        if name in ("tensor", "as_tensor", "new_tensor"):
            return on_gpu or made_there
        if name in ("__getitem__", "__setitem__") and on_gpu:
            if not is_marked(args[0]):
                raise RuntimeError("a host tensor was indexed or filled from the device")
            return any(
                isinstance(index, list)
                or (
                    isinstance(index, Tensor)
                    and (index.dtype == torch.bool or not is_marked(index))
                )
                for index in (args[1] if isinstance(args[1], tuple) else [args[1]])
            )
        return on_gpu and name in READ_BY_THE_HOST | SIZED_BY_VALUES

    def _move(self, name, tensor, *args, non_blocking=False, **kwargs):
        there, dtype = is_marked(tensor) and name != "cpu", tensor.dtype
        for value in (*args, *kwargs.values()):
            if isinstance(value, Tensor):
                there, dtype = is_marked(value), value.dtype
            elif isinstance(value, torch.dtype):
                dtype = value
            else:
                there = str(value).startswith("cuda")
        if there != is_marked(tensor) and not non_blocking:
            self.wait()
        moved = tensor.to(dtype, copy=True)
        return marked(moved) if there else moved


def launch(program, *args, **kwargs):
    """A scan keeps the share τ⁸ of each sequence, in runs."""
    assert all(is_marked(part) for part in args if isinstance(part, Tensor))
    with torch._C.DisableTorchFunction():
        if program is gpu_kernels.rescale_rows:
            args[1].fill_(1)
        if program is gpu_kernels.token_cosines:
            args[3].zero_()
        if program is gpu_kernels.average_groups:
            args[5].fill_(1)
        if program is gpu_kernels.scan_panel:
            for gap, (first, length) in zip(args[5].tolist(), args[6].tolist(), strict=True):
                args[-2][first : first + length] = torch.arange(length) * (1 - gap) ** 8


@contextmanager
def simulated_gpu():
    with ExitStack() as stack:
        gpu = SimulatedGpu()
        stream = SimpleNamespace(synchronize=gpu.wait)
        stack.enter_context(patch.object(torch.accelerator, "current_stream", lambda _: stream))
        stack.enter_context(patch.object(JITFunction, "run", launch))
        yield stack.enter_context(gpu)
