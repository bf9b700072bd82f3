"""Starts a server, asks about three pictures with and without the plugin, and stops it."""

import base64
import time
from pathlib import Path

from openai import OpenAI
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tests.server import serve

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PICTURES = ["528c608a.jpg", "844a1cce.jpg", "dcace9b5.jpg"]
QUESTION = "What product is shown?"
SIDES = {"stock": "off", "plugin": "auto"}
RESOLUTION = '{"size": {"longest_edge": 1536}}'


def image_part(name: str) -> dict:
    data = base64.b64encode((Path(__file__).parent / "pictures" / name).read_bytes()).decode()
    return {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{data}"}}


def ask(client: OpenAI, picture: str, tau: str) -> tuple[float, list[str]]:
    content = [image_part(picture), {"type": "text", "text": QUESTION}]
    started = time.perf_counter()
    reply = client.chat.completions.create(
        model=MODEL,
        messages=[{"role": "user", "content": content}],
        max_tokens=16,
        temperature=0,
        extra_body={"vllm_xargs": {"tofu_tau": tau}},
    )
    seconds, tofu = time.perf_counter() - started, reply.tofu
    return seconds, [
        reply.choices[0].message.content.strip(),
        f"{tofu['tokens_out']} of {tofu['tokens_in']}",
        f"{tofu['encoder_work']:.0%}",
        f"{seconds:.1f} s",
    ]


def main() -> None:
    console = Console()
    console.print(f"Starting vLLM with {MODEL}; this takes a minute or two.")
    columns = ["picture", "", "answer", "visual tokens", "encoder's work", "time"]
    table, totals = Table(*columns, title=QUESTION), dict.fromkeys(SIDES, 0.0)
    with (
        console.status("Starting") as status,
        serve(MODEL, "--mm-processor-kwargs", RESOLUTION, "--dtype", "float32") as server,
    ):
        client = OpenAI(base_url=f"{server.url}/v1", api_key="unused")
        for picture in PICTURES:
            status.update(f"Asking about {picture}")
            for side, tau in SIDES.items():
                seconds, cells = ask(client, picture, tau)
                totals[side] += seconds
                table.add_row(*map(Text, [picture, side, *cells]))
            table.add_section()
    console.print(table)
    console.print(f"The plugin was {totals['stock'] / totals['plugin']:.1f} times as fast.")


main()
