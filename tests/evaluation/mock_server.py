"""A stand-in for an OpenAI server, for testing the client's side of a run.

Its model names an image's colour, uses a token for each 32 × 32 pixels, keeps the share `tau` of
them, and calls everything grey once fewer than half are left.
"""

import base64
import io
import json
import math
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from PIL import Image

TEXT_TOKENS = 10
KV_BYTES_PER_TOKEN = 4096
COLOURS = {(255, 0, 0): "Red.", (0, 0, 255): "Blue."}


def images_of(body):
    parts = body["messages"][-1]["content"]
    urls = [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]
    return [Image.open(io.BytesIO(base64.b64decode(url.split(",")[1]))) for url in urls]


def text_of(body):
    return "".join(part.get("text", "<image>") for part in body["messages"][-1]["content"])


def visual_tokens(body):
    images = images_of(body)
    if edge := body.get("mm_processor_kwargs", {}).get("size", {}).get("longest_edge"):
        return len(images) * math.ceil(edge / 64) ** 2 * 4
    return sum(math.ceil(image.width / 32) * math.ceil(image.height / 32) for image in images)


def completion(text, **fields):
    return 200, {"choices": [{"message": {"content": text}}], **fields}


def refusal(status, message):
    return status, {"error": {"message": message}}


class Mock:
    """`intercept(body)` may answer in the model's place, "drop" a request, or "cut" it short."""

    def __init__(self):
        self.url = ""
        self.model = "mock"
        self.auto_rule = "cautious"
        self.key = None
        self.retry_after_ms = 1
        self.chats = []
        self.intercept = lambda body: None

    @property
    def asked(self):
        """The requests that carried a question, and not the test picture."""
        return [body for body in self.chats if "cache_salt" in body and body["max_tokens"] > 2]

    def respond(self, path, body):
        if path == "/v1/models":
            return 200, {"data": [{"id": self.model}]}
        if path == "/metrics":
            values = {"visual_tokens_in": 30, "visual_tokens_out": 20}
            values["kv_bytes_saved"] = 10 * KV_BYTES_PER_TOKEN
            return 200, "".join(
                f'tofu_{k}_total{{model_name="m"}} {v}\n' for k, v in values.items()
            )
        if path == "/tokenize":
            return 200, {"count": TEXT_TOKENS + visual_tokens(body)}
        self.chats.append(body)
        return self.intercept(body) or self.chat(body)

    def chat(self, body):
        tau = body["vllm_xargs"]["tofu_tau"]
        rule, share = {
            "off": ("off", 1),
            "auto": (self.auto_rule, 0.75),
            "paper": ("paper", 0.4),
        }.get(tau, ("fixed", tau))
        if share > 1:
            return refusal(400, "tau must be at most 1")
        before = visual_tokens(body)
        after = math.ceil(before * share)
        colour = COLOURS.get(images_of(body)[0].convert("RGB").getpixel((0, 0)), "Other.")
        return completion(
            colour if share >= 0.5 else "Grey.",
            usage={"prompt_tokens": TEXT_TOKENS + after, "completion_tokens": 2},
            tofu={"rule": rule, "tokens_in": before, "tokens_out": after},
        )


@contextmanager
def running_mock():
    mock = Mock()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
            if mock.key and self.headers["Authorization"] != f"Bearer {mock.key}":
                response = refusal(401, "Unauthorized")
            else:
                response = mock.respond(self.path, body)
            if response == "cut":
                self.send_response(200)
                self.send_header("Content-Length", "1000")
                self.end_headers()
            elif response != "drop":
                status, content = response
                self.send_response(status)
                self.send_header("Retry-After-Ms", str(mock.retry_after_ms))
                self.end_headers()
                self.wfile.write(
                    (content if type(content) is str else json.dumps(content)).encode()
                )

        do_GET = do_POST

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 32

    with Server(("127.0.0.1", 0), Handler) as server:
        mock.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield mock
        finally:
            server.shutdown()
