"""A profile: what `calibrate` fitted for one model, as a JSON file of plain data."""

import hashlib
import zlib
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from vllm_tofu.errors import TofuError

MAX_PROFILE_BYTES = 16 * 2**20
CONTEXT_FEATURES = 4
"""What the network sees of a token besides its columns."""


Finding = Literal["holds", "exceeded", "too few to tell"]


class _Record(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        ser_json_bytes="base64",
        val_json_bytes="base64",
    )


class ModelIdentity(_Record):
    name: str
    architecture: str
    weights: str | None = Field(description="A fingerprint of the weights, if they could be read.")


class Data(_Record):
    questions: int
    images: int = Field(description="An image counts once for each question that shows it.")
    visual_tokens: int


class Measured(_Record):
    questions: int
    kept: float = Field(description="The share of visual tokens.")
    divergence: float = Field(description="The chance that a sampled token is not stock's.")
    margin: float | None = Field(description="Half of the divergence's 95 % interval.")
    same_answers: int = Field(description="Greedy answers that equal stock's.")


class Calibration(_Record):
    data: Data
    tolerance: float
    fitted: Measured
    held_out: Measured | None
    verdict: Finding


class Weighting(_Record):
    """The network that scores a token, and how the score steers the scan."""

    name: Literal["attention-weighted fusion"] = "attention-weighted fusion"
    slack_power: float = Field(ge=0, le=4)
    mass_power: float = Field(ge=0, le=4)
    columns: int = Field(ge=1, description="Of a token.")
    offset: float
    checksum: int
    weights: bytes = Field(description="Little-endian float32: a row for each hidden unit.")

    def units(self) -> np.ndarray:
        """Each row has a weight for every feature, then the unit's bias and its output weight."""
        return np.frombuffer(self.weights, "<f4").reshape(-1, self.columns + CONTEXT_FEATURES + 2)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if zlib.crc32(self.weights) != self.checksum:
            raise ValueError("the weights do not match their checksum")
        if not (self.weights and np.isfinite(self.units()).all()):
            raise ValueError("the weights must be finite numbers")
        return self


class Profile(_Record):
    format: Literal[1]
    model: ModelIdentity
    tau: float = Field(gt=0, le=1)
    min_keep: float = Field(ge=0, le=1)
    calibration: Calibration | None = None
    method: Weighting

    @cached_property
    def digest(self) -> str:
        """Of what decides a result."""
        text = self.model_dump_json(include={"tau", "min_keep", "method"})
        return hashlib.sha256(text.encode()).hexdigest()[:8]


def load_profile(path: str | Path) -> Profile:
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            text = file.read(MAX_PROFILE_BYTES + 1)
    except (OSError, UnicodeDecodeError) as error:
        raise TofuError(f"cannot read the profile {path}: {error}") from error
    if len(text) > MAX_PROFILE_BYTES:
        raise TofuError(f"{path} is no profile: it is over {MAX_PROFILE_BYTES // 2**20} MiB")
    try:
        return Profile.model_validate_json(text)
    except ValidationError as error:
        first = min(error.errors(), key=lambda found: found["loc"] != ("format",))
        cause = ": ".join(filter(None, [".".join(map(str, first["loc"])), first["msg"]]))
        if first["loc"] == ("format",) and isinstance(first["input"], int):
            raise TofuError(f"the profile {path} needs a later vllm-tofu: {cause}") from error
        raise TofuError(f"the profile {path} is damaged: {cause}") from error
