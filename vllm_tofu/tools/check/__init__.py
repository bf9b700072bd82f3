"""`vllm-tofu check`: tests a running server against its own stock path."""
