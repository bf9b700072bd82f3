"""Parts of the questions that have no image in common."""

from collections.abc import Sequence

from vllm_tofu.measure.attachments import attachments
from vllm_tofu.measure.jsonl import blaming
from vllm_tofu.measure.queries import Query

Group = list[Query]


def group_by_image(queries: Sequence[Query]) -> list[Group]:
    """Questions that share an image, even through others or under another name, stay together.

    The order is fixed and pseudo-random within each task.
    """
    leader: dict[str, str] = {}

    def find(image: str) -> str:
        while (above := leader.setdefault(image, image)) != image:
            leader[image] = image = leader[above]
        return image

    firsts = []
    for query in queries:
        digests = []
        for each in attachments(query.body()):
            digests.append(each.digest())
            if each.is_inline_image and digests[-1] not in leader:
                with blaming(f"question {query.id!r}"):
                    each.picture()  # A damaged one is reported now, and not an hour into the run.
            leader[find(digests[-1])] = find(digests[0])
        firsts.append(digests[0])
    groups: dict[str, Group] = {}
    for query, first in zip(queries, firsts, strict=True):
        groups.setdefault(find(first), []).append(query)
    return [groups[key] for key in sorted(groups, key=lambda key: (groups[key][0].task, key))]
