"""A profile: what `calibrate` fitted for one model, as a JSON file of plain data."""

import hashlib
import zlib
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from vllm_tofu.errors import TofuError
from vllm_tofu.profiles.resolution import Resolution, code_of

MAX_PROFILE_BYTES = 16 * 2**20
CONTEXT_FEATURES = 4
"""What the network sees of a token besides its columns."""
_UNITS = "Little-endian float32: a row for each hidden unit."


HeldOutVerdict = Literal["holds", "exceeded", "too few to tell"]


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
    margin: float | None = Field(description="From the divergence to its 95 % interval's top.")
    same_answers: int = Field(description="Greedy answers that equal stock's.")
    # Format 1 has none of the rest.
    encoded: float = Field(default=1, description="The share of visual tokens.")
    encoder_work: float = Field(default=1, description="As a share of stock's.")
    time: float | None = Field(
        default=None, description="To the first token, as a share of stock's."
    )
    worst_images: float | None = Field(
        default=None, description="The divergence of the worst tenth."
    )
    tasks: dict[str, float] = Field(default={}, description="The divergence of each.")
    small_print: tuple[int, int] = Field(
        default=(0, 0), description="Labels read, of those that stock read."
    )


class Costs(_Record):
    """Seconds for one token on the calibration's device."""

    encoder: float
    language_model: float


class Calibration(_Record):
    data: Data
    tolerance: float
    fitted: Measured
    held_out: Measured | None
    verdict: HeldOutVerdict
    costs: Costs | None = None
    tried: list[Measured] = Field(default=[], description="Under cross-validation, as `fitted` is.")
    no_profile: Measured | None = None
    elsewhere: list[tuple[Resolution, Measured]] = Field(default=[], description="Held out.")


class Weighting(_Record):
    """The network that scores a token, and how the score steers the scan."""

    name: Literal["attention-weighted fusion"] = "attention-weighted fusion"
    slack_power: float = Field(ge=0, le=4)
    mass_power: float = Field(ge=0, le=4)
    columns: int = Field(ge=1, description="Of a token.")
    offset: float
    checksum: int
    weights: bytes = Field(description=_UNITS)

    def units(self) -> np.ndarray:
        return _units(self.weights, self.checksum, self.columns + CONTEXT_FEATURES)

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.units()
        return self


class Rating(_Record):
    """The network that scores a cell of a tile before that is encoded."""

    features: int = Field(ge=1)
    offset: float
    checksum: int
    weights: bytes = Field(description=_UNITS)

    def units(self) -> np.ndarray:
        return _units(self.weights, self.checksum, self.features)

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.units()
        return self


def _units(weights: bytes, checksum: int, features: int) -> np.ndarray:
    """Each row has a weight for every feature, then the unit's bias and its output weight."""
    if zlib.crc32(weights) != checksum:
        raise ValueError("the weights do not match their checksum")
    units = np.frombuffer(weights, "<f4").reshape(-1, features + 2)
    if not (weights and np.isfinite(units).all()):
        raise ValueError("the weights must be finite numbers")
    return units


class Thinning(_Record):
    """How the plain patches of a mosaic's tiles are grouped in the encoder."""

    change: float = Field(ge=0, le=1, description="A patch that varies by no more is plain.")
    share: float = Field(gt=0, le=1, description="Of its patches, a blank tile keeps this.")


class Skipping(_Record):
    """What is not encoded. Each kind is `None` unless the calibration had such input."""

    rating: Rating | None = None
    threshold: float = Field(
        default=0, ge=0, description="A mosaic's tiles that rate lower are skipped,"
    )
    max_detail: float = Field(
        default=0, ge=0, description="unless they have more detail than this."
    )
    least_tiles: int = Field(default=0, ge=0, description="So many of the best always stay.")
    thinning: Thinning | None = None
    image_change: float | None = Field(
        default=None, ge=0, le=1, description="Up to this, blocks repeat."
    )
    clip_change: float | None = Field(
        default=None, ge=0, le=1, description="And a clip's, or its frames."
    )


class Profile(_Record):
    format: Literal[1, 2]
    model: ModelIdentity
    resolutions: list[Resolution] | None = Field(
        default=None, description="Format 1 is used at any."
    )
    tau: float = Field(gt=0, le=1)
    min_keep: float = Field(ge=0, le=1)
    calibration: Calibration | None = None
    skipping: Skipping | None = None
    method: Weighting

    @cached_property
    def digest(self) -> str:
        """Of what decides a result."""
        deciding = {"tau", "min_keep", "method", "skipping"}
        text = self.model_dump_json(include=deciding, exclude_none=True)
        return hashlib.sha256(text.encode()).hexdigest()[:8]

    def changed(self, **fields: object) -> Self:
        """A copy with a digest of its own."""
        return self.model_validate(
            {key: getattr(self, key) for key in type(self).model_fields} | fields
        )

    def was_checked_at(self, codes: set[int]) -> bool:
        return self.resolutions is None or codes <= set(map(code_of, self.resolutions))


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
