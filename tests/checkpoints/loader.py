"""`--load-format seeded`, for a checkpoint that has no weights."""

from vllm.model_executor.model_loader import DummyModelLoader, register_model_loader

from tests.checkpoints.weights import random_weight

SEEDED = "seeded"


@register_model_loader(SEEDED)
class SeededLoader(DummyModelLoader):
    def load_weights(self, model, model_config):
        for name, weight in model.named_parameters():
            weight.data.copy_(random_weight(name, tuple(weight.shape), weight.device))


class Extension:
    """As `--worker-extension-cls`, it has a server's workers import this module."""
