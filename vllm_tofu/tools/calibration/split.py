"""Parts of the questions that have no image in common."""

import hashlib
from pathlib import Path

from vllm_tofu.measure.client import open_image
from vllm_tofu.measure.questions import Question

Group = list[Question]


def group_by_image(questions: list[Question]) -> list[Group]:
    """Questions that share an image, even through others or under another name, stay together.

    The order is fixed and pseudo-random within each task.
    """
    leader: dict[bytes, bytes] = {}

    def find(image: bytes) -> bytes:
        while (above := leader.setdefault(image, image)) != image:
            leader[image] = image = leader[above]
        return image

    paths = dict.fromkeys(path for question in questions for path in question.images)
    contents = {path: _content(path) for path in paths}
    for question in questions:
        first, *others = (contents[path] for path in question.images)
        for other in others:
            leader[find(other)] = find(first)
    groups: dict[bytes, Group] = {}
    for question in questions:
        groups.setdefault(find(contents[question.images[0]]), []).append(question)
    return [groups[key] for key in sorted(groups, key=lambda key: (groups[key][0].task, key))]


def _content(path: Path) -> bytes:
    with open_image(path) as image:
        image.load()  # A damaged file is reported now, and not an hour into the run.
    return hashlib.sha256(path.read_bytes()).digest()
