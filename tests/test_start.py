"""The flags, and what is refused at start, through vLLM's own parser and configuration."""

import pytest
import torch
import yaml
from vllm import LLM, AsyncEngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tests.checkpoints import checkpoint
from vllm_tofu.errors import TofuError
from vllm_tofu.integration.positions import positions_of
from vllm_tofu.integration.versions import unsupported


@pytest.fixture(scope="module")
def parse():
    parser = FlexibleArgumentParser()
    serve = parser.add_subparsers().add_parser("serve")
    serve.add_argument("model_tag")
    AsyncEngineArgs.add_cli_args(serve)

    def parse(*flags):
        args = parser.parse_args(["serve", "model", "--trust-remote-code", *map(str, flags)])
        args.model = str(checkpoint("internvl"))
        return AsyncEngineArgs.from_cli_args(args)

    return parse


def test_without_the_flag_the_configuration_is_stocks(parse):
    config = parse().create_engine_config()
    assert config.additional_config == {}
    assert config.model_config.multimodal_config.mm_processor_cache_type == "lru"


def test_parsed_flags_can_be_passed_on_as_vllm_does(parse):
    assert AsyncEngineArgs(**vars(parse("--plugin", "tofu"))).additional_config == {"tofu": {}}


def test_flags_add_to_each_other(parse):
    flags = ["--additional-config.other", 1, "--tofu-config", '{"tau": 0.9, "cache_gb": 1}']
    args = parse("--plugin", "tofu", *flags, "--tofu-config.keep", 0.4)
    assert args.additional_config == {"other": 1, "tofu": {"keep": 0.4, "cache_gb": 1}}


@pytest.mark.parametrize("start", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_yaml_file(parse, tmp_path, start, newline):
    lines = ["plugin: tofu", "tofu_config:", "  tau: off", "  allow: [keep]", ""]
    (tmp_path / "serve.yaml").write_bytes((start + newline.join(lines)).encode())
    args = parse("--config", tmp_path / "serve.yaml")
    assert args.additional_config == {"tofu": {"tau": False, "allow": ["keep"]}}


def test_presets_on_the_command_line_add_to_the_files(parse, tmp_path):
    presets = {"a": {"tau": 0.9, "scope": "request"}, "b": {"keep": 0.5}}
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump({"tofu-config": {"presets": presets}}))
    flags = ["--tofu-config.presets.a.keep", 0.3, "--tofu-config.presets.c.tau", "off"]
    args = parse("--config", tmp_path / "serve.yaml", "--plugin", "tofu", *flags)
    assert args.additional_config["tofu"]["presets"] == {
        "a": {"keep": 0.3, "scope": "request"},
        "b": {"keep": 0.5},
        "c": {"tau": "off"},
    }


def test_settings_without_the_plugin_are_not_ignored(parse):
    with pytest.raises(SystemExit, match="needs --plugin tofu"):
        parse("--tofu-config.tau", 0.9)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--tofu-config.tau", 7], "tofu-config.tau must be"),
        (["--tofu-config.method", "best"], "method must be one of tofu, random, hired"),
        (["--tofu-config.presets.canary.tau", 0.9], "'canary' is no served model"),
        (["--tofu-config.profile", "missing.json"], "cannot read the profile"),
        (["--enable-lora", "--enable-tower-connector-lora"], "tower-connector-lora"),
        (["--tofu-config.audit", 0.1, "--max-logprobs", 0], "audit needs"),
        (["--video-pruning-rate", 0.5], "video-pruning-rate"),
        (["--mm-encoder-only"], "mm-encoder-only"),
        (["--language-model-only"], "takes no images"),
        (["--runner", "pooling"], "--runner generate"),
        (["--compilation-config.cudagraph_mm_encoder", "true"], "cudagraph_mm_encoder"),
        (["--distributed-executor-backend", "external_launcher"], "external_launcher"),
        (["--hf-overrides.is_encoder_decoder", "true"], "cross-attention"),
    ],
)
def test_refused_in_one_line(parse, flags, cause):
    with pytest.raises(SystemExit, match=f"^tofu: [^\n]*{cause}[^\n]*$"):
        parse("--plugin", "tofu", *flags).create_engine_config()


def test_the_rust_front_end_is_refused(parse, monkeypatch):
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", "1")
    with pytest.raises(SystemExit, match="RUST_FRONTEND"):
        parse("--plugin", "tofu").create_engine_config()


def test_a_program_gets_an_exception_and_no_exit():
    with pytest.raises(TofuError, match=r"tofu-config\.keep must be"):
        LLM(str(checkpoint("internvl")), additional_config={"tofu": {"keep": 40}})


def test_versions():
    assert not any(map(unsupported, ["0.32.0", "0.32.0+cpu", "0.36.2rc1.dev3+g1234"]))
    assert all(map(unsupported, ["0.31.9", "0.37.0", "1.33.0", "dev"]))


LONG_ROPE = {"rope_type": "longrope", "original_max_position_embeddings": 4096}
LONG_ROPE |= {"short_factor": [1.0] * 16, "long_factor": [4.0] * 16}


@pytest.mark.parametrize(
    ("rope", "length", "positions"),
    [
        ({"rope_type": "default"}, 1024, 8192),
        (LONG_ROPE, 1024, 4096),
        (LONG_ROPE, 4096, 4096),
        (LONG_ROPE, 6000, 8192),
        ({"rope_type": "dynamic", "factor": 2.0}, 16384, 8192),
        ({"rope_type": "linear", "factor": 2.0}, 16384, 16384),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}, 999, 8192),
    ],
)
def test_the_positions_are_the_rows_of_the_table_that_vllm_builds(rope, length, positions):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers import rotary_embedding

    rope = rope | {"rope_theta": 1e4}
    config = AsyncEngineArgs(
        hf_overrides={"llm_config": {"max_position_embeddings": 8192, "rope_parameters": rope}},
        model=str(checkpoint("internvl-phi3")),
        trust_remote_code=True,
        max_model_len=length,
        additional_config={"tofu": {}},
    ).create_engine_config()
    assert positions_of(config).count == positions
    with set_current_vllm_config(config):
        table = rotary_embedding.get_rope(32, 8192, rope_parameters=rope, dtype=torch.float32)
    if rope["rope_type"] != "longrope":  # That one has both tables in one.
        assert len(table.cos_sin_cache) == positions


@pytest.mark.parametrize(("has_kv_cache", "gaps"), [(False, "optional"), (True, "never")])
def test_gaps_are_closed_for_a_drafter_that_takes_slots_from_them(
    parse, monkeypatch, has_kv_cache, gaps
):
    from vllm.config import SpeculativeConfig, VllmConfig

    # EAGLE's drafter needs Triton.
    monkeypatch.setattr(SpeculativeConfig, "uses_draft_kv_cache", lambda _: has_kv_cache)
    monkeypatch.setattr(VllmConfig, "use_v2_model_runner", False)
    drafts = '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}'
    config = parse("--plugin", "tofu", "--speculative-config", drafts).create_engine_config()
    assert (positions_of(config).gaps, positions_of(config).drafts) == (gaps, 3)
