"""The entry point. `integration/patches.py` lists all that it goes on to change in vLLM."""


def register() -> None:
    """vLLM calls this once in each of its processes."""
    from vllm_tofu.integration.patches import apply
    from vllm_tofu.integration.versions import installed_is_unsupported

    apply("flags")
    if not installed_is_unsupported():
        apply("detect engine")
