"""A stand-in for an OpenAI server, for testing the client's side of a run.

Its model names an image's colour, uses a token for each 32 × 32 pixels, keeps the share `tau` of
them, and calls everything grey once fewer than half are left. A character is a token, and has a
probability of 0.9 times that share, or 0.01 less while it is being written.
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
END, OTHER = 0, 1
COLOURS = {(255, 0, 0): "Red.", (0, 0, 255): "Blue."}


def user_parts(body):
    """Of the last turn that has parts."""
    turns = body.get("messages") or body["input"]
    return [turn["content"] for turn in turns if isinstance(turn.get("content"), list)][-1]


def images_of(body):
    urls = [part["image_url"] for part in user_parts(body) if "image_url" in part]
    urls = [url["url"] if isinstance(url, dict) else url for url in urls]
    return [Image.open(io.BytesIO(base64.b64decode(url.split(",")[1]))) for url in urls]


def text_of(body):
    return "".join(part.get("text", "<image>") for part in user_parts(body))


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
        self.readings = []
        self.max_logprobs = 20
        self.presets = None
        """From served names to `tau`. With them, a request may set no key."""
        self.intercept = lambda body: None

    @property
    def asked(self):
        """The requests that carried a question, and not the test picture."""
        return [body for body in self.chats if "cache_salt" in body and body.get("max_tokens") != 2]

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
        if path == "/detokenize":
            return 200, {"prompt": "".join(map(chr, body["tokens"]))}
        if body.get("logprobs"):
            self.readings.append(body)
            return self.with_logprobs(body)
        assert path == ("/v1/responses" if "input" in body else "/v1/chat/completions")
        self.chats.append(body)
        return self.intercept(body) or self.chat(body)

    def rule_of(self, body):
        tau = self.presets[body["model"]] if self.presets else body["vllm_xargs"]["tofu_tau"]
        named = {"off": ("off", 1), "auto": (self.auto_rule, 0.75), "paper": ("paper", 0.4)}
        return named.get(tau, ("fixed", tau))

    def chat(self, body, text=None, calls=()):
        if self.presets and body.get("vllm_xargs"):
            return refusal(400, "tofu_tau is not allowed here; allowed: none")
        rule, share = self.rule_of(body)
        if share > 1:
            return refusal(400, "tau must be at most 1")
        before = visual_tokens(body)
        after = math.ceil(before * share)
        colour = COLOURS.get(images_of(body)[0].convert("RGB").getpixel((0, 0)), "Other.")
        text = (colour if share >= 0.5 else "Grey.") if text is None else text
        tofu = {"rule": rule, "tokens_in": before, "tokens_out": after}
        if body.get("vllm_xargs", {}).get("tofu_skip") == "true":
            tofu["tokens_encoded"] = before // 2
        if "input" in body:
            output = [{"type": "message", "content": [{"type": "output_text", "text": text}]}]
            output += [{"type": "function_call", **call} for call in calls]
            usage = {"input_tokens": TEXT_TOKENS + after, "output_tokens": 2}
            return 200, {"output": output, "usage": usage, "tofu": tofu}
        message = {"content": text, "tool_calls": [{"function": call} for call in calls]}
        usage = {"prompt_tokens": TEXT_TOKENS + after, "completion_tokens": 2}
        return 200, {"choices": [{"message": message}], "usage": usage, "tofu": tofu}

    def with_logprobs(self, body):
        if body["top_logprobs"] > self.max_logprobs:
            return refusal(400, "more log-probabilities than allowed")
        _, response = self.chat(body)
        [choice], chance = response["choices"], 0.9 * self.rule_of(body)[1]

        def likeliest(token, chance):
            return {token: math.log(chance), OTHER: math.log(1 - chance)}

        def position(token, chance):
            found = likeliest(token, chance).items()
            return {str(t): {"logprob": value, "decoded_token": chr(t)} for t, value in found}

        def step(token, chance):
            found = likeliest(token, chance).items()
            top = [{"token": f"token_id:{t}", "logprob": value} for t, value in found]
            return top[0] | {"top_logprobs": top}

        if body.get("continue_final_message"):
            prompt = [ord(":")] * response["usage"]["prompt_tokens"]
            answer = list(map(ord, body["messages"][-1]["content"]))
            response["prompt_token_ids"] = prompt + answer
            response["prompt_logprobs"] = [position(token, 0.5) for token in prompt]
            response["prompt_logprobs"] += [position(token, chance) for token in answer]
            steps = [step(END, chance)]
        else:
            tokens = [*map(ord, choice["message"]["content"]), END]
            steps = [step(token, chance - 0.01) for token in tokens]
        choice["logprobs"] = {"content": steps}
        return 200, response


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
