"""The ways to reduce an image's rows. A new one is one file here, and one line of this table."""

from vllm_tofu.methods.base import Method
from vllm_tofu.methods.hired import HiRED
from vllm_tofu.methods.random import RandomSampling
from vllm_tofu.methods.tofu import ToFu

METHODS: dict[str, Method] = {
    "tofu": ToFu(),
    "random": RandomSampling(),
    "hired": HiRED(),
}
