"""A real `vllm serve` on loopback, and a client for it."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from vllm_tofu.measure.client import user_message

ROOT = Path(__file__).parent.parent
PICTURES = sorted((ROOT / "demo" / "pictures").glob("*.jpg"))
CPU_VARIABLES = Path(sys.prefix) / "engine.env"
ON_GPU = not CPU_VARIABLES.exists()


def engine_environment():
    """What vLLM needs here: the variables that the CPU environment's builder wrote."""
    if ON_GPU:  # So that float32 there is as exact as the oracle's.
        return {"TRITON_F32_DEFAULT": "ieee", "NVIDIA_TF32_OVERRIDE": "0"}
    return dict(line.split("=", 1) for line in CPU_VARIABLES.read_text().split())


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@dataclass
class Server:
    url: str
    process: subprocess.Popen
    log: Path
    http: httpx.Client
    model: str = ""

    @property
    def pid(self):
        return self.process.pid

    def body(self, images, text="Describe.", tofu=None, **body):
        """A greedy chat request. An image is a path, a PIL image or a ready content part."""
        content = [
            image if isinstance(image, dict) else user_message([image])["content"][0]
            for image in images
        ]
        return {
            "model": self.model,
            "messages": [{"role": "user", "content": [*content, {"type": "text", "text": text}]}],
            "max_tokens": 6,
            "temperature": 0,
            "vllm_xargs": {f"tofu_{key}": value for key, value in (tofu or {}).items()},
        } | body

    def post(self, *args, **kwargs):
        return self.http.post("/v1/chat/completions", json=self.body(*args, **kwargs))

    def chat(self, *args, **kwargs):
        """The JSON of a response that must succeed."""
        response = self.post(*args, **kwargs)
        assert response.status_code == 200, response.text
        return response.json()

    def metrics(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        """The sum of a metric's series that have the labels."""
        values = [
            sample.value
            for sample in self.metrics()
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        assert values, f"no series {name} {labels}"
        return sum(values)


def vllm_command(*arguments):
    return [str(Path(sys.executable).with_name("vllm")), *map(str, arguments)]


@contextmanager
def running(command, env=None):
    """A process and its log. It ends with all that it has started."""
    with tempfile.NamedTemporaryFile("w", prefix="vllm-", suffix=".log") as log:
        process = subprocess.Popen(
            list(map(str, command)),
            stdout=log,
            stderr=subprocess.STDOUT,
            env=os.environ | engine_environment() | (env or {}),
            start_new_session=True,
        )
        try:
            yield process, Path(log.name)
        finally:
            text = Path(log.name).read_text()
            if sys.exception() or "fatal error" in text:
                print(text[-200_000:], file=sys.stderr)
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def serve_command(model, *flags, plugin=True):
    """Later flags win over the defaults here."""
    defaults = ["--enforce-eager", "--dtype", "bfloat16", *(["--plugin", "tofu"] * plugin)]
    defaults += ["--gpu-memory-utilization", 0.2] * ON_GPU  # Several servers run at once.
    return vllm_command("serve", model, *defaults, *flags)


@contextmanager
def serve(model, *flags, plugin=True, env=None, timeout=600):
    port = free_port()
    command = serve_command(model, "--host", "127.0.0.1", "--port", port, *flags, plugin=plugin)
    url = f"http://127.0.0.1:{port}"
    with (
        running(command, env) as (process, log),
        httpx.Client(base_url=url, timeout=timeout) as http,
    ):
        server = Server(url, process, log, http)
        server.model = _wait_until_ready(server, time.monotonic() + timeout)
        yield server


def _wait_until_ready(server, deadline):
    while server.process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            return server.http.get("/v1/models", timeout=5).json()["data"][0]["id"]
        time.sleep(0.5)
    raise RuntimeError("vLLM did not start")
