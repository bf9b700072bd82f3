"""Which profile an engine uses: the operator's, or else the one shipped for its weights."""

from pathlib import Path
from typing import TYPE_CHECKING

from vllm_tofu.errors import TofuError
from vllm_tofu.profiles.fingerprint import fingerprint, sample_files
from vllm_tofu.profiles.format import Profile, load_profile

if TYPE_CHECKING:
    from vllm.config import ModelConfig

SHIPPED = Path(__file__).parent / "shipped"
_ADVICE = "make one with `vllm-tofu calibrate`"


def candidates(path: str | None, model: "ModelConfig") -> list[Profile]:
    """Those that may fit, as far as one can tell before the weights are there."""
    if path is None:
        shipped = map(load_profile, sorted(SHIPPED.glob("*.json")))
        return [found for found in shipped if found.model.architecture == model.architecture]
    profile = load_profile(path)
    if profile.calibration and profile.calibration.verdict == "exceeded":
        raise TofuError(f"the profile {path} exceeded its tolerance when it was checked: {_ADVICE}")
    if profile.method.columns != model.get_hidden_size():
        raise TofuError(
            f"the profile was fitted for {profile.model.name}, not for {model.model}: {_ADVICE}"
        )
    return [profile]


def choose(path: str | None, model: "ModelConfig", loaded: str | None) -> Profile | None:
    """`loaded` is the fingerprint of the tensors that the model was given, if it was given any."""
    profiles = candidates(path, model)
    if found := next((p for p in profiles if loaded and p.model.weights == loaded), None):
        return found
    # A loader can pass over some tensors, and a folder can hold more than one set.
    on_disk = fingerprint(sample_files(model.model, model.revision)) if profiles else None
    for profile in profiles:
        fitted = profile.model
        known = fitted.weights and (loaded or on_disk)
        if fitted.weights == on_disk if known else fitted.name == model.model:
            return profile
        if path:
            raise TofuError(
                f"the profile was fitted for {fitted.name} (weights {fitted.weights}), "
                f"not for {model.model} (weights {loaded or on_disk}): {_ADVICE}"
            )
    return None
