"""What the serving benchmarks share: options, pictures, and the stored result."""

import argparse
import os
import platform
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import cpuinfo
from PIL import Image, ImageOps
from pydantic_core import to_json

from tests.server import PICTURES, ROOT
from vllm_tofu.tools.cli.arguments import positive

RESULTS = ROOT / "benchmarks/results"
QUESTION = "What do these show?"


def options(parser: argparse.ArgumentParser, rounds: int) -> argparse.Namespace:
    """Adds those of every benchmark, and parses. `flags` are the ones left for the server."""
    parser.epilog, parser.allow_abbrev = "Other flags go to `vllm serve`.", False
    parser.add_argument("--rounds", type=positive, default=rounds, help="(%(default)s)")
    parser.add_argument("--output", type=Path, default=RESULTS, metavar="DIR")
    args, flags = parser.parse_known_args()
    args.flags = flags
    return args


def squares(folder: Path, count: int, side: int) -> list[Path]:
    """Different square crops of the demo's photos. Squares all take the same number of tiles."""
    paths = [folder / f"{side}-{index}.jpg" for index in range(count)]
    for index, path in enumerate(paths):
        lap, picture = divmod(index, len(PICTURES))
        with Image.open(PICTURES[picture]) as photo:
            ImageOps.fit(photo, (side, side), bleed=0.02 * lap).save(path, quality=90)
    return paths


def store(path: Path, **content: Any) -> None:
    cpu = cpuinfo.get_cpu_info()
    machine = {
        "cpu": cpu["brand_raw"],
        "avx512_bf16": "avx512_bf16" in cpu["flags"],
        "cores": len(os.sched_getaffinity(0)),
        "python": platform.python_version(),
        **{name: version(name) for name in ("vllm", "torch")},
    }
    stored = {"format": 1, "date": datetime.now(UTC).date(), "machine": machine, **content}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(to_json(stored, indent=1) + b"\n")
    print(f"Stored in {path}")
