"""Algorithm 1 of the ToFu paper, line by line: the oracle for the fast kernels."""

import torch
from torch import Tensor

from vllm_tofu.kernels.results import Fused


def fuse_reference(
    tokens: Tensor,
    tau: float,
    slack: Tensor | None = None,
    precision: torch.dtype = torch.float64,
) -> Fused:
    """Fuse one token at a time, computing in `precision`.

    A zero row has cosine 0 with everything, and the first of several equally close means wins.
    With `slack`, row i's threshold is 1 − (1 − τ)·slack[i].
    """
    means = torch.empty(tokens.shape, dtype=precision, device=tokens.device)
    weights: list[int] = []
    assignment: list[int] = []
    tiny = torch.finfo(precision).tiny
    for index, token in enumerate(tokens.detach().to(precision)):
        threshold = tau if slack is None else 1 - (1 - tau) * float(slack[index])
        row = len(weights)
        if weights:
            cosines = torch.cosine_similarity(token[None], means[:row], eps=tiny).clamp(max=1)
            if float(cosines.max()) > threshold:
                row = int(cosines.argmax())
        if row == len(weights):
            means[row] = token
            weights.append(1)
        else:
            means[row] = (means[row] * weights[row] + token) / (weights[row] + 1)
            weights[row] += 1
        assignment.append(row)
    return Fused(
        means[: len(weights)].to(tokens.dtype),
        torch.tensor(weights, dtype=torch.int64, device=tokens.device),
        torch.tensor(assignment, dtype=torch.int64, device=tokens.device),
    )
