"""`vllm-tofu eval`: the same questions under several settings, each against stock."""
