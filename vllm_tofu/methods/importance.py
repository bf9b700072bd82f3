"""A profile's method: a small network rates each token, and the rating steers Algorithm 1."""

import torch
from torch import Tensor

from vllm_tofu.profiles.format import Weighting

SCORE_RANGE = (-10, 4)
"""Keeps the squares of weighted rows within float32."""


def features(rows: Tensor) -> Tensor:
    """Each of an image's rows, with its size, its place, and its likeness to the whole."""
    rows = rows.float()
    place = torch.arange(1, len(rows) + 1, device=rows.device)
    context = [
        rows.norm(dim=1).log1p(),
        place.log(),
        place.flip(0).log(),
        torch.cosine_similarity(rows, rows.mean(0, keepdim=True)),
    ]
    return torch.cat([rows, torch.stack(context, dim=1)], dim=1)


class Importance:
    def __init__(self, method: Weighting, device: torch.device | str) -> None:
        self._method = method
        units = torch.tensor(method.units(), dtype=torch.float32, device=device)
        self._inner, self._bias, self._outer = units[:, :-2], units[:, -2], units[:, -1]

    def score(self, rows: Tensor) -> Tensor:
        """The logarithm of how much each row matters: above 0 for those that matter most."""
        hidden = torch.addmm(self._bias, features(rows), self._inner.T).relu()
        return (hidden @ self._outer + self._method.offset).clamp(*SCORE_RANGE)

    def __call__(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """What the scan compares, how readily each row merges, and its weight in the mean."""
        score = self.score(rows).nan_to_num()  # The scanner is what reports a NaN in the rows.
        mass = (self._method.mass_power * score).exp()
        # No slack is below 1, so a search can reach whatever Algorithm 1 reaches.
        slack = (-self._method.slack_power * score.clamp(max=0)).exp()
        return rows * mass[:, None], slack, mass
