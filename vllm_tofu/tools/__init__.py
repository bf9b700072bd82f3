"""The commands of `vllm-tofu`."""
