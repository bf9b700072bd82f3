"""Imports point one way."""

import ast

import pytest

from tests.server import ROOT

PACKAGE = ROOT / "vllm_tofu"
# A part may import its own modules and those of later lines.
LAYERS = [
    ["tools"],
    ["plugin"],
    ["integration"],
    ["frontend", "core", "worker"],
    ["methods"],
    ["messages"],
    ["models", "rows", "__init__"],
    ["kernels", "measure"],
    ["rule", "settings", "profiles"],
    ["errors", "devices"],
]
# Plain data types, which is all of vLLM that the other parts may name.
VLLM_TYPES = {"vllm.config.ModelConfig", "vllm.multimodal.inputs.MultiModalKwargsItem"}
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}


def part_of(file):
    return file.relative_to(PACKAGE).parts[0].removesuffix(".py")


def imported(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("part", sorted({part_of(file) for file in PACKAGE.rglob("*.py")}))
def test_imports_point_down(part):
    for file in (file for file in PACKAGE.rglob("*.py") if part_of(file) == part):
        for top, *rest in imported(file):
            if top == "vllm_tofu" and rest[0] != part:
                assert DEPTH[rest[0]] > DEPTH[part], f"{file} imports {rest[0]}"
            if top == "vllm" and part != "integration":
                allowed = VLLM_TYPES if part in ("models", "profiles") else set()
                assert ".".join([top, *rest]) in allowed, f"{file} imports vLLM"
