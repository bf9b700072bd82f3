"""The language side of every checkpoint: a byte tokenizer, a chat template and a model size."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

PAD, START, END = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())
# The ids of "!" to "~", which sort first among the bytes.
PRINTABLE = slice(0, 94)

LANGUAGE_MODEL = {
    "vocab_size": 384,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
    # A low base makes every rotary dimension turn within one image, so that positions matter.
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "pad_token_id": len(BYTES),
    "bos_token_id": len(BYTES) + 1,
    "eos_token_id": len(BYTES) + 2,
}

# Qwen3.5's: a recurrent layer, and then one with a KV cache.
HYBRID = {
    "head_dim": 64,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "rope_parameters": LANGUAGE_MODEL["rope_parameters"]
    | {"partial_rotary_factor": 0.5, "mrope_section": [6, 5, 5], "mrope_interleaved": True},
}

CHAT_TEMPLATE = """\
{%- if tools %}<|im_start|>system
Tools: {{ tools | tojson }}<|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message['role'] }}
{% if message['content'] is string %}{{ message['content'] }}
{%- elif message['content'] %}
{%- for part in message['content'] %}
{%- if part['type'] == 'image' %}IMAGE
{%- elif part['type'] == 'video' %}VIDEO
{%- else %}{{ part['text'] }}
{%- endif %}
{%- endfor %}
{%- endif %}
{%- for call in message['tool_calls'] or [] -%}
<tool_call>{{ call['function'] | tojson }}</tool_call>
{%- endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def language_model(model_type: str, **changes) -> dict:
    return LANGUAGE_MODEL | {"model_type": model_type} | changes


def chat_template(image: str, video: str = "") -> str:
    """ChatML, with the family's placeholders for an image and a video."""
    return CHAT_TEMPLATE.replace("VIDEO", video).replace("IMAGE", image)


def tokenizer(special: list[str], template: str, **named: str) -> PreTrainedTokenizerFast:
    """One token a byte, then the special tokens; `named` are those that a processor looks up."""
    core = Tokenizer(models.BPE({byte: index for index, byte in enumerate(BYTES)}, merges=[]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens([PAD, START, END, *special, *named.values()])
    core.add_tokens(["<tool_call>", "</tool_call>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token=PAD,
        bos_token=START,
        eos_token=END,
        chat_template=template,
        extra_special_tokens=named,
    )
