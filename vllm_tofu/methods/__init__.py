"""The ways to reduce an image's rows. A new one is one file here, and one line of this table."""

from pkgutil import resolve_name

from vllm_tofu.methods.base import Method

_CLASSES = {
    "tofu": "tofu:ToFu",
    "random": "random:RandomSampling",
    "hired": "hired:HiRED",
}

METHODS: dict[str, Method] = {
    name: resolve_name(f"{__name__}.{place}")() for name, place in _CLASSES.items()
}
