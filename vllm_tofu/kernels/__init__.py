"""Token fusion: tensors in, tensors out. Nothing here imports vLLM."""
