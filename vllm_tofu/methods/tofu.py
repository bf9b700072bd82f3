"""ToFu: each group's mean takes the place of its first member."""

import torch

from vllm_tofu.kernels.kernel import first_members, means_of
from vllm_tofu.methods.base import Method
from vllm_tofu.methods.series import Grouping, Series, concatenate
from vllm_tofu.rows import Reduced


class ToFu(Method):
    def reduce(self, series: Series, grouping: Grouping) -> list[Reduced]:
        assignment = grouping.assignment
        visual = concatenate([image.visual for image in series.images])
        means, first = means_of(visual, assignment, grouping.mass), first_members(assignment)
        del visual  # The layout's return takes as much room again.
        results, start = [], 0
        for image, groups in zip(series.images, series.split(assignment), strict=True):
            bounds = first.new_tensor([start, start + len(groups)])
            own = slice(*torch.searchsorted(first, bounds).tolist())
            places, rows = first[own] - start, means[own]
            if not len(places):  # Earlier images took all of it, and vLLM needs a placeholder.
                places = first.new_zeros(1)
                rows = means_of(image.visual, torch.zeros_like(groups))
            results.append(image.reduced(places, rows, groups, grouping.tau))
            start += len(groups)
        return results
