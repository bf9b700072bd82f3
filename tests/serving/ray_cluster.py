"""A real Ray cluster of one node, on loopback.

vLLM takes Ray only on an accelerator, so a platform plugin has the CPU count as Ray's one GPU.
"""

import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.server import ROOT, free_port, running
from tests.serving.support import eventually

PACKAGES = ["ray==2.61.0", "msgpack"]
PLUGIN = {
    "ray_on_cpu-0.dist-info/METADATA": "Name: ray-on-cpu\nVersion: 0\n",
    "ray_on_cpu-0.dist-info/entry_points.txt": (
        f"[vllm.platform_plugins]\nray_on_cpu = {__name__}:platform\n"
    ),
    "ray_on_cpu.py": (
        "from vllm.platforms.cpu import CpuPlatform\n"
        "class Platform(CpuPlatform):\n"
        "    ray_device_key = 'GPU'\n"
    ),
}


def platform():
    return "ray_on_cpu.Platform"


@contextmanager
def start(folder):
    """Yields the variables that lead vLLM to it. Ray is installed in `folder`, for this alone."""
    if not (folder / "ray").exists():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target"]
        subprocess.run([*install, folder, *PACKAGES], check=True)
    for name, text in PLUGIN.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    port = free_port()
    env = {
        "PYTHONPATH": os.pathsep.join(map(str, [folder, ROOT])),
        "RAY_ADDRESS": f"127.0.0.1:{port}",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this keeps it on loopback.
    }
    with tempfile.TemporaryDirectory() as state:
        command = [sys.executable, Path(folder, "bin", "ray"), "start", "--head", "--block"]
        command += ["--port", port, "--num-gpus", 1, "--num-cpus", 1, "--temp-dir", state]
        command += ["--include-dashboard", "false", "--object-store-memory", 2**28]
        with running(command, env) as (process, log):
            eventually(lambda: process.poll() or "Ray runtime started" in log.read_text(), 120)
            assert process.poll() is None
            yield env
