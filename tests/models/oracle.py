"""What a fused prompt should answer, worked out with none of the plugin's adapters or rewriting.

The rows, the prompt and its positions come from vLLM's own path, and the groups from the
reference kernel. The shortened prompt is then sent as plain tokens, and the rows and positions are
put in on its way into the model. For Qwen's models Transformers answers, as a second opinion on
M-RoPE and deep-stack features.
"""

import uuid
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from unittest.mock import patch

import torch
from transformers import AutoModelForImageTextToText
from vllm.utils.serial_utils import tensor2base64

from tests.models.answer import QUESTION, STEPS, TOP, Answer
from tests.models.engine import greedy, results_of
from tests.models.families import FAMILY
from vllm_tofu.kernels.reference import fuse_reference


@dataclass
class Encoded:
    rows: torch.Tensor
    layout: torch.Tensor
    placeholder: int


@lru_cache(8)
def stock_rows(engine, name):
    engine.forget()
    with results_of(engine.model, "embed_multimodal") as results:
        prompt = engine.chat([name], tau="off").prompt_token_ids
    ((rows,),) = results
    placeholder, count = Counter(prompt).most_common(1)[0]
    assert count == len(rows)
    return rows.cpu().clone(), placeholder


def encode(engine, name):
    """Layout rows are those that do not depend on the picture."""
    rows, placeholder = stock_rows(engine, name)
    other_rows, _ = stock_rows(engine, f"{name} negative")
    return Encoded(rows, (rows - other_rows).abs().amax(1) < 1e-3, placeholder)


def fuse_in_place(rows, layout, tau, width):
    """Write each group's mean over its first member, and return the mask of what stays."""
    visual, stays = (~layout).nonzero()[:, 0], layout.clone()
    assignment = fuse_reference(rows[visual, :width], tau).assignment
    for group in assignment.unique():
        members = visual[assignment == group]
        rows[members[0]] = rows[members].float().mean(0)
        stays[members[0]] = True
    return stays


@torch.inference_mode()
def expect(engine, media, tau, question=QUESTION, scope="image", positions="close", fault=None):
    """The answer, and how many rows each item keeps. A `fault` makes it wrong in one way.

    `tau` can be a list, with one for each item.
    """
    items = [encode(engine, name) for name in media]
    sizes = [len(item.rows) for item in items]
    rows, layout = torch.cat([i.rows for i in items]), torch.cat([i.layout for i in items])
    width = engine.llm.llm_engine.model_config.get_hidden_size()
    sequences = sizes if scope == "image" else sum(sizes)
    taus = tau if isinstance(tau, list) else [tau] * len(items)
    parts = zip(rows.split(sequences), layout.split(sequences), taus, strict=False)
    stays = torch.cat([fuse_in_place(*part, width) for part in parts])
    if fault == "rows swapped":
        rows[stays & ~layout] = rows[stays & ~layout].roll(1, 0)
    if fault == "layout moved":
        rows[stays] = torch.cat([rows[stays & ~layout], rows[layout]])
    answer = answer_from(engine, media, question, rows, stays, fault, positions == "keep")
    return answer, [int(part.sum()) for part in stays.split(sizes)]


@torch.inference_mode()
def answer_from(engine, media, question, rows, stays, fault=None, with_gaps=False):
    """The answer when the unfused prompt has these visual rows, less those that do not stay."""
    tokens, positions = stock_prompt(engine, media, question)
    is_row = torch.isin(tokens, torch.tensor([stock_rows(engine, name)[1] for name in media]))
    kept = (~is_row).masked_scatter(is_row, stays)
    if positions is None:
        positions = torch.arange(len(tokens)) if with_gaps else kept.cumsum(0) - 1
    following = positions.max() + 1 + (fault == "answer shifted")
    positions = positions[..., kept]
    if fault == "positions transposed":
        positions = positions[[0, 2, 1]]
    if fault == "time frozen":
        positions[0, is_row[kept]] = positions[0, is_row[kept]][0]
    answer = transformers_answer if FAMILY[engine.name].by_transformers else vllm_answer
    return answer(engine, tokens[kept], rows[stays], is_row[kept], positions, following)


def vllm_answer(engine, tokens, rows, is_row, positions, following):
    model, step = engine.model, slice(0, 0)
    embed, forward = model.embed_input_ids, model.forward
    generated = (following + torch.arange(STEPS)).expand(*positions.shape[:-1], -1)
    places = torch.cat([positions, generated], dim=-1)
    is_row = torch.cat([is_row, is_row.new_zeros(STEPS)])

    def with_rows(input_ids, *_, **__):
        nonlocal step
        step = slice(step.stop, step.stop + len(input_ids))
        own = rows[is_row[: step.start].sum() : is_row[: step.stop].sum()].to(input_ids.device)
        return embed(input_ids, [own] if len(own) else [], is_multimodal=is_row[step])

    def moved(positions, **inputs):
        return forward(positions=places[..., step].to(positions).expand_as(positions), **inputs)

    with patch.multiple(model, embed_input_ids=with_rows, forward=moved):
        prompt = {"prompt_token_ids": tokens.tolist(), "cache_salt": uuid.uuid4().hex}
        (output,) = engine.llm.generate(prompt, greedy(), use_tqdm=False)
    return Answer.of(output)


def stock_prompt(engine, media, question):
    if "mrope_section" not in (engine.path / "config.json").read_text():
        return torch.tensor(engine.chat(media, question, tau="off").prompt_token_ids), None
    with results_of(engine.model, "get_mrope_input_positions") as results:
        tokens = engine.chat(media, question, tau="off").prompt_token_ids
    return torch.tensor(tokens), results[-1][0]


@lru_cache(1)
def transformers_model(path):
    return AutoModelForImageTextToText.from_pretrained(
        path, dtype=torch.float32, attn_implementation="eager"
    )


def transformers_answer(engine, tokens, rows, is_row, positions, following):
    model = transformers_model(engine.path)
    decoder = model.model.language_model
    text = decoder.embed_tokens(tokens)
    prompt = torch.nn.functional.pad(text, (0, rows.shape[1] - text.shape[1]))
    prompt[is_row] = rows
    embeddings, *deep_stack = prompt.split(decoder.config.hidden_size, dim=1)
    inputs = {"inputs_embeds": embeddings[None], "position_ids": positions[:, None]}
    if deep_stack:
        inputs["visual_pos_masks"] = is_row[None]
        inputs["deepstack_visual_embeds"] = [level[is_row] for level in deep_stack]
    answer = Answer(len(prompt), [], [])
    for step in range(STEPS):
        output = decoder(**inputs, use_cache=True)
        top = model.lm_head(output.last_hidden_state[0, -1]).log_softmax(-1).topk(TOP)
        answer.tokens.append(int(top.indices[0]))
        answer.logprobs += top.values.flip(0).tolist()
        inputs = {
            "input_ids": top.indices[None, :1],
            "position_ids": (following + step).expand(3, 1, 1),
            "past_key_values": output.past_key_values,
        }
    return answer


def as_embeddings(engine, name):
    """The content part that a client would send in place of the pixels."""
    return {"type": "image_embeds", "image_embeds": tensor2base64(stock_rows(engine, name)[0])}
