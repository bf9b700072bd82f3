"""`fuse`, and the two steps behind it: scanning and pooling, each on the tensors' own device."""

from collections import defaultdict
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import Protocol

import torch
from torch import Tensor

from vllm_tofu.devices import fetch, send, take
from vllm_tofu.errors import TofuError
from vllm_tofu.kernels.reference import fuse_reference
from vllm_tofu.kernels.results import Fused, count_rows, first_members
from vllm_tofu.kernels.steps import Steps, finish

__all__ = [
    "Fused",
    "Scanner",
    "count_rows",
    "first_members",
    "fuse",
    "means_of",
    "pool",
    "self_check",
]

NOT_FINITE = "tokens contain NaN or infinity, so they have no cosine"
DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
# Multiples of the golden ratio cover a sequence evenly, and never follow a column of its grid.
SAMPLE = [step * 0.6180339887 % 1 for step in range(1, 129)]


def fuse(tokens: Tensor, tau: float) -> Fused:
    """Fuse the rows of an [M, N] tensor by Algorithm 1 of the ToFu paper.

    In order, each row joins the most similar running mean if their cosine is above `tau`, and
    starts a new one otherwise. A zero row has cosine 0 with everything, so it stays alone.
    """
    (assignment,) = Scanner([tokens]).assign([tau])
    if assignment is None:
        raise TofuError("tau must be a number, not None")
    return pool(tokens, assignment)


class _Batch(Protocol):
    """Sequences of one device, dtype and width, as a back end has prepared them."""

    @property
    def finite(self) -> bool: ...

    def scan(self, taus: dict[int, float]) -> Steps[dict[int, Tensor]]: ...

    def nearest_cosines(self, place: int, sample: list[int], /) -> Tensor: ...


class Scanner:
    """Several [M, N] sequences, checked and prepared once, to be scanned at any τ.

    With a slack vector, row i merges only if its cosine is above 1 − (1 − τ)·slack[i].
    A sequence's result never depends on the others.
    """

    def __init__(
        self,
        sequences: Sequence[Tensor],
        slacks: Sequence[Tensor | None] | None = None,
        *,
        vetted: bool = False,
    ) -> None:
        """`vetted` promises valid values, and saves the wait for the device that checks them."""
        self._slacks = list(slacks or [None] * len(sequences))
        alike = defaultdict(list)
        for index, (tokens, slack) in enumerate(zip(sequences, self._slacks, strict=True)):
            _check_tokens(tokens)
            if slack is not None and not vetted:
                _check_per_row("slack", slack, len(tokens))
            if len(tokens):
                alike[tokens.device, tokens.dtype, tokens.shape[1]].append(index)
        self.lengths = [len(tokens) for tokens in sequences]
        self._gaps: dict[int, list[float]] = {}
        self._batches: list[tuple[list[int], _Batch]] = []
        for indices in alike.values():
            batch = _backend(sequences[indices[0]]).Batch(
                [sequences[index].detach() for index in indices],
                [self._slacks[index] for index in indices],
            )
            if not (vetted or batch.finite):
                raise TofuError(NOT_FINITE)
            self._batches.append((indices, batch))

    def assign(self, taus: Sequence[float | None]) -> list[Tensor | None]:
        """Each sequence's [M] int64 assignment at its τ, on the host; None skips a sequence."""
        return finish(self.scan(taus))

    def scan(self, taus: Sequence[float | None]) -> Steps[list[Tensor | None]]:
        """`assign`, in steps."""
        assignments: list[Tensor | None] = [None] * len(taus)
        pending = {}
        for index, (tau, length) in enumerate(zip(taus, self.lengths, strict=True)):
            if tau is None:
                continue
            if isinstance(tau, str) or not 0 < tau <= 1:
                raise TofuError(f"tau must be a number above 0 and at most 1, not {tau!r}")
            if tau < 1 and length:
                pending[index] = float(tau)
            else:
                assignments[index] = torch.arange(length)
        for indices, batch in self._batches:
            wanted = {place: pending[i] for place, i in enumerate(indices) if i in pending}
            if wanted:
                for place, assignment in (yield from batch.scan(wanted)).items():
                    assignments[indices[place]] = assignment
        return assignments

    def neighbour_gaps(self, index: int) -> list[float]:
        """For a sample of rows, about the 1 − τ at which each would join an earlier row."""
        if not self._gaps:  # Those of all sequences take one wait.
            indices = [(i, place, b) for own, b in self._batches for place, i in enumerate(own)]
            found = fetch([self._gaps_of(*each) for each in indices])
            self._gaps = {i: gaps.tolist() for (i, *_), gaps in zip(indices, found, strict=True)}
        return self._gaps[index]

    def _gaps_of(self, index: int, place: int, batch: _Batch) -> Tensor:
        length, slack = self.lengths[index], self._slacks[index]
        sample = [*range(length)] if length <= len(SAMPLE) else [int(at * length) for at in SAMPLE]
        gaps = 1 - batch.nearest_cosines(place, sample)
        if slack is None:
            return gaps
        room = take(slack, torch.tensor(sample)).to(gaps)
        return torch.where(room > 0, gaps / room, 1)


def pool(tokens: Tensor, assignment: Tensor, mass: Tensor | None = None) -> Fused:
    """Average the rows that share an output row, weighted by `mass` if it is given.

    Sums are kept in float32 or better and in a fixed order. A row that stays alone comes back
    bit for bit.
    """
    _check_tokens(tokens)
    if assignment.shape != (len(tokens),):
        raise TofuError(f"{len(tokens)} tokens have an assignment of shape {[*assignment.shape]}")
    if mass is not None:
        _check_per_row("mass", mass, len(tokens))
    on_host = assignment.cpu()
    if not (sizes := on_host.bincount()).all():
        raise TofuError("the assignment leaves an output row without members")
    means = means_of(tokens, on_host, mass) if len(tokens) else tokens.detach().clone()
    return Fused(means, send(sizes, tokens.device), send(assignment, tokens.device))


def means_of(tokens: Tensor, assignment: Tensor, mass: Tensor | None = None) -> Tensor:
    """`pool`'s rows, for a valid assignment on the host, with no wait for the device."""
    runs = assignment.argsort(stable=True), assignment.bincount()
    order, sizes = (send(part, tokens.device) for part in runs)
    if mass is None:
        mass = tokens.new_ones(len(tokens), dtype=torch.float32)
    mass = send(mass.detach(), tokens.device).float().contiguous()
    return _backend(tokens).average(tokens.detach(), order, sizes, mass)


def self_check(device: torch.device | str, dtype: torch.dtype) -> None:
    """Compile all that serving needs on this device, and compare it with the reference."""
    generator = torch.Generator(device="cpu").manual_seed(0)
    noise = torch.randn(320, 72, generator=generator, dtype=torch.float32, device="cpu")
    # Longer than a panel, with no cosine near τ. The tight group makes the CPU change its screen.
    rows = torch.cat([noise[0] + 0.1 * noise[:80], noise[:80].repeat(3, 1) + 0.005 * noise[80:]])
    # A profile compares float32 keys whatever the model's dtype is.
    for tokens in (rows.to(checked) for checked in {dtype, torch.float32}):
        expected, on_device = fuse_reference(tokens, 0.999), tokens.to(device)
        actual = fuse(on_device, 0.999)
        Scanner([on_device]).neighbour_gaps(0)
        same_rows = torch.equal(actual.assignment.cpu(), expected.assignment)
        if not (same_rows and torch.allclose(actual.tokens.cpu(), expected.tokens, 0.01, 1e-4)):
            raise TofuError(
                f"the fusion kernel disagrees with its reference on {device} in {tokens.dtype}"
            )


def _backend(tokens: Tensor) -> ModuleType:
    """Imported on first use: a CPU needs no Triton, and a GPU no numba."""
    on_gpu = tokens.is_cuda and tokens.dtype != torch.float64
    return import_module("vllm_tofu.kernels.gpu" if on_gpu else "vllm_tofu.kernels.cpu")


def _check_tokens(tokens: Tensor) -> None:
    if not isinstance(tokens, Tensor):
        raise TofuError(f"tokens must be a torch tensor, not {type(tokens).__name__}")
    if tokens.ndim != 2 or tokens.shape[1] == 0:
        raise TofuError(f"tokens must have the shape [M, N] with N ≥ 1, not {[*tokens.shape]}")
    if tokens.dtype not in DTYPES:
        raise TofuError(f"tokens must be floating point of 16 bits or more, not {tokens.dtype}")


def _check_per_row(name: str, values: Tensor, length: int) -> None:
    if values.shape != (length,) or not (values.isfinite() & (values >= 0)).all():
        raise TofuError(f"{name} must be {length} finite numbers, none below 0")
