"""Runs `vllm-tofu eval` on a few one-colour pictures."""

import json

from PIL import Image

from vllm_tofu.tools.cli import main
from vllm_tofu.tools.evaluation.results import Results


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def question(number, colour="red", **fields):
    text = f"What colour is picture {number}?"
    return {"id": f"q{number}", "images": [f"{colour}.png"], "question": text, **fields}


class Workspace:
    def __init__(self, path, url):
        self.path, self.url, self.output = path, url, path / "out"
        Image.new("RGB", (256, 256), "red").save(path / "red.png")
        Image.new("RGB", (512, 256), "blue").save(path / "blue.png")
        self.source = path / "questions.jsonl"
        self.write(
            question(0, task="warm", answer="red"),
            question(1, task="warm", answer="grey"),
            question(2, "blue", task="cold", answer="blue"),
            question(3, "blue", task="cold", answer="blue"),
        )

    def write(self, *questions):
        write_lines(self.source, questions)

    def eval(self, *flags):
        main(["eval", str(self.source), "-o", str(self.output), "--url", self.url, *flags])
        return self.rows

    @property
    def results(self):
        return Results.model_validate_json((self.output / "results.json").read_text())

    @property
    def rows(self):
        return {row.setting: row for row in self.results.overall}
