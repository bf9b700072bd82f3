"""Every name of vLLM's that the plugin relies on is in the sources of each supported release."""

import argparse
import ast
import asyncio
import concurrent.futures
import contextlib
import contextvars
import hashlib
import http
import json
import logging
import math
import pkgutil
import random
import subprocess
import sys
import time
import uuid
import warnings
import zipfile
from collections import Counter
from collections.abc import Coroutine
from importlib.util import find_spec
from pathlib import Path

import cachetools
import numpy as np
import prometheus_client
import pydantic
import pytest
import torch
from PIL import Image, ImageOps

from tests.server import ROOT
from vllm_tofu.integration.names import NAMES, NAMES_IN
from vllm_tofu.integration.patches import PATCHES
from vllm_tofu.integration.versions import NEWEST, OLDEST

RELEASES = [f"0.{minor}.0" for minor in range(OLDEST[1], NEWEST[1] + 1)]
# The leading parameters that the wrappers take by position.
PARAMETERS = {
    "add_cli_args": ["parser"],
    "from_cli_args": ["cls", "args"],
    "_initialize_kv_caches": ["self", "vllm_config"],
    "_get_mm_prompt_updates": ["self", "mm_items", "hf_processor_mm_kwargs", "out_mm_kwargs"],
    "generate": ["self", "prompt"],
    "EngineCore.add_request": ["self", "request"],
    "preprocess_add_request": ["self", "request"],
    "decode": ["self", "bufs"],
    "from_request": ["cls"],
    "check_admission": ["self", "n", "request_id"],
    "_reject_add_in_shutdown": ["self", "request"],
    "_reject_utility_in_shutdown": ["self", "client_idx", "call_id", "method_name"],
    "_apply_prompt_extras": ["self", "prompts", "prompt_extras"],
    "_merge_mm_kwargs": ["self", "cache", "mm_hashes", "mm_is_cached"],
    "add_request": ["self", "request_id", "prompt", "params"],
    "_render_and_add_requests": ["self", "prompts", "params"],
    "load_bytes": ["self", "data"],
    "preprocess_chat": ["self", "request"],
    "create_chat_completion": ["self", "request", "raw_request"],
    "create_batch_chat_completion": ["self", "request", "raw_request"],
    "create_responses": ["self", "request", "raw_request"],
    "collective_rpc": ["self", "method"],
}


@pytest.fixture(
    scope="module",
    params=["installed", *(pytest.param(release, marks=pytest.mark.slow) for release in RELEASES)],
)
def sources(request):
    if request.param == "installed":
        return Path(find_spec("vllm").origin).parents[1]
    folder = request.config.cache.mkdir("vllm-wheels")
    pattern = f"vllm-{request.param}-*.whl"
    if not any(folder.glob(pattern)):
        download = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary", ":all:"]
        subprocess.run([*download, "--dest", folder, f"vllm=={request.param}"], check=True)
    return zipfile.Path(next(folder.glob(pattern)))


def module(sources, name):
    path = name.replace(".", "/")
    files = [file for end in (".py", "/__init__.py") if (file := sources / (path + end)).is_file()]
    return ast.parse(files[0].read_text(encoding="utf-8")) if files else None


def definition(tree, name):
    (found,) = [node for node in tree.body if getattr(node, "name", None) == name]
    return found


def names_bound(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.alias):
            yield node.asname or node.name
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            yield getattr(node, "id", None) or getattr(node, "attr", None)


def test_patched_methods(sources):
    for target in (target for stage in PATCHES.values() for target in stage):
        path, name = target.split(":")
        owner, method = name.split(".")
        arguments = definition(definition(module(sources, path), owner), method).args
        expected = PARAMETERS.get(name) or PARAMETERS.get(method, ["self"])
        assert [argument.arg for argument in arguments.args][: len(expected)] == expected, target


def missing(sources, table):
    for target, names in table.items():
        path, _, owner = target.partition(":")
        tree = definition(module(sources, path), owner) if owner else module(sources, path)
        yield from (f"{target}.{name}" for name in set(names.split()) - set(names_bound(tree)))


def test_names(sources):
    assert not list(missing(sources, NAMES))
    for release, names in NAMES_IN.items():
        assert f"vllm-{release}" not in str(sources) or not list(missing(sources, names))


def parsed(folder):
    return [ast.parse(file.read_text(encoding="utf-8")) for file in folder.rglob("*.py")]


def attributes_used(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "").endswith("attr"):
            yield getattr(node.args[1], "value", "")


def attributes_defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef):
            for member in node.body:
                targets = getattr(member, "targets", [getattr(member, "target", member)])
                targets = getattr(targets[0], "elts", targets)
                yield from (getattr(each, "id", getattr(each, "name", "")) for each in targets)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr if getattr(node.value, "id", "") == "self" else ""


def test_the_table_has_every_name_that_is_not_ours_or_a_librarys():
    libraries = [
        argparse,
        argparse.ArgumentParser,
        asyncio,
        asyncio.Task,
        json,
        logging,
        math,
        random,
    ]
    libraries += [hashlib, hashlib.sha256(), cachetools.LRUCache]
    libraries += [asyncio.AbstractEventLoop, concurrent.futures.wait([]), contextlib.ExitStack]
    libraries += [
        contextvars.Context,
        contextvars.ContextVar,
        http.HTTPStatus,
        logging.Logger,
        pkgutil,
        time,
        uuid,
    ]
    libraries += [uuid.UUID, warnings, pydantic.BaseModel, prometheus_client.Gauge, ExceptionGroup]
    libraries += [torch, torch.accelerator, torch.Tensor, torch.nn.Module, staticmethod]
    libraries += [torch.nn, torch.nn.functional, bytes, str, list, dict, set, Coroutine, Counter]
    libraries += [
        np,
        np.random,
        np.random.Generator,
        Image,
        Image.Image,
        Image.Resampling,
        ImageOps,
    ]
    known = {name for library in libraries for name in dir(library)}
    known |= {name for tree in parsed(ROOT / "vllm_tofu") for name in attributes_defined(tree)}
    for table in NAMES, *NAMES_IN.values():
        known |= {name for names in table.values() for name in names.split()}
    known |= {target.rpartition(".")[2] for stage in PATCHES.values() for target in stage}
    # Our own flags and attribute, Transformers' configs, Starlette's parsed body, OpenAI's errors.
    known |= {"plugin", "tofu", "tofu_config", "max_position_embeddings", "rope_parameters"}
    known |= {"_json", "code", "_mode", "_size"}  # The last two are how Pillow is extended.
    trees = parsed(ROOT / "vllm_tofu" / "integration")
    assert {name for tree in trees for name in attributes_used(tree)} - known == set()


def test_imports(sources):
    imports = {
        (node.module, alias.name)
        for file in (ROOT / "vllm_tofu").rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "vllm"
        for alias in node.names
    }
    assert len(imports) > 10
    for path, name in imports:
        assert module(sources, f"{path}.{name}") or name in names_bound(module(sources, path)), name
