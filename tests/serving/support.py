"""What the serving tests share: pictures, comparisons and waiting."""

import base64
import io
import json
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

POISON = (255, 0, 255)


def picture(seed, size=(448, 448)):
    """Coloured blocks, so that some tokens repeat and every seed differs."""
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST)


def poisoned_picture():
    """The encoder fails on this, once `tests.serving.faults` is told how."""
    return Image.new("RGB", (224, 224), POISON)


def encoded(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def part(data, **extra):
    url = f"data:image/png;base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url}, **extra}


def clip(frames):
    data = ",".join(base64.b64encode(encoded(frame, "JPEG")).decode() for frame in frames)
    return {"type": "video_url", "video_url": {"url": f"data:video/jpeg;base64,{data}"}}


def embeds(rows):
    torch.save(rows, buffer := io.BytesIO())
    return {"type": "image_embeds", "image_embeds": base64.b64encode(buffer.getvalue()).decode()}


def cold():
    """Request fields with which no cache knows anything, and log-probabilities come back."""
    return {"cache_salt": uuid.uuid4().hex, "logprobs": True}


def logprobs(reply, choice=0):
    return [token["logprob"] for token in reply["choices"][choice]["logprobs"]["content"]]


def same(reply):
    """Equal to the log-probabilities of a float32 reply, up to the order of additions."""
    return pytest.approx(logprobs(reply), abs=2e-3)


def saved(reply):
    return reply["tofu"]["tokens_in"] - reply["tofu"]["tokens_out"]


def cached(reply):
    return [image["cached"] for image in reply["tofu"]["images"]]


def events(response):
    assert response.status_code == 200, response.text
    lines = [line.removeprefix("data: ") for line in response.text.splitlines()]
    return [json.loads(line) for line in lines if line.startswith("{")]


def at_once(function, arguments):
    with ThreadPoolExecutor(len(arguments)) as pool:
        return list(pool.map(function, arguments))


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never came to pass"
        time.sleep(0.02)
    return value


def ask_workers(server, method, *arguments):
    response = server.http.post("/collective_rpc", json={"method": method, "args": arguments})
    assert response.status_code == 200, response.text
    return response.json()["results"] if response.content else None


def lora_flags(folder):
    """For an adapter of the tiny InternVL that is served as "tuned"."""
    generator = torch.Generator().manual_seed(0)
    layer = "base_model.model.language_model.model.layers.0.self_attn.o_proj"
    shapes = {f"{layer}.lora_A.weight": (8, 128), f"{layer}.lora_B.weight": (128, 8)}
    weights = {name: torch.randn(shape, generator=generator) / 4 for name, shape in shapes.items()}
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return ["--enable-lora", "--lora-modules", f"tuned={folder}", "--dtype", "bfloat16"]
