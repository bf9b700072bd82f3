"""What operators and requests may choose."""

from collections.abc import Mapping
from typing import Annotated, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
)

from vllm_tofu.errors import Refusal

REQUEST_PREFIX = "tofu_"
RULE_KEYS = ("tau", "keep", "budget")


def _no_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("a boolean is no number")
    return value


_Number = BeforeValidator(_no_boolean)
Share = Annotated[float, Field(gt=0, le=1), _Number]
Count = Annotated[int, Field(ge=1, lt=2**63), _Number]
_SHARE = "a number above 0 and at most 1"
_COUNT = "a whole number of at least 1"


class SettingError(Refusal):
    """A setting that cannot be used. `field` is its name as the user wrote it."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field} {problem}", field=field)


class Settings(BaseModel):
    """The keys that a server, a preset and a request share. `None` leaves one to the next."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    # A description completes the sentence "KEY must be ...".
    tau: Literal["auto", "paper", "cautious", "off"] | Share | None = Field(
        None, description=f'"auto", "paper", "cautious", "off" or {_SHARE}'
    )
    keep: Share | None = Field(None, description=_SHARE)
    budget: Count | None = Field(None, description=_COUNT)
    scope: Literal["image", "request"] | None = Field(None, description='"image" or "request"')
    skip: bool | None = Field(None, description="true or false")
    positions: Literal["keep", "close"] | None = Field(None, description='"keep" or "close"')
    method: str | None = Field(None, description="the name of a method")
    seed: Annotated[int, _Number] | None = Field(
        None, ge=0, lt=2**63, description="a whole number of at least 0"
    )

    @field_validator("tau", mode="before")
    @classmethod
    def _read_yaml_off(cls, value: object) -> object:
        return "off" if value is False else value

    def chosen(self) -> dict[str, object]:
        return self.model_dump(include=set(Settings.model_fields), exclude_none=True)


class Config(Settings):
    """`--tofu-config`: the server's default settings, and the keys that only it has."""

    profile: str | None = Field(None, description="the path of a file")
    presets: dict[str, Settings] = Field({}, description="a table from model names to settings")
    allow: tuple[str, ...] = Field(
        ("tau", "keep", "budget", "scope", "skip", "positions"),
        description=f"a list out of {', '.join(Settings.model_fields)}",
    )
    min_keep: Annotated[float, _Number] = Field(0, ge=0, le=1, description="a number from 0 to 1")
    audit: Annotated[float, _Number] = Field(0, ge=0, le=1, description="a number from 0 to 1")
    cache_gb: Annotated[float, _Number] = Field(2, ge=0, description="a number of at least 0")
    max_item_tokens: Count | None = Field(None, description=_COUNT)
    max_request_tokens: Count = Field(2**20, description=_COUNT)
    max_waiting: Count = Field(2048, description=_COUNT)
    max_waiting_gb: Annotated[float, _Number] = Field(8, gt=0, description="a number above 0")

    @field_validator("allow", mode="before")
    @classmethod
    def _split_commas(cls, value: object) -> object:
        return value.replace(",", " ").split() if isinstance(value, str) else value

    @field_validator("allow")
    @classmethod
    def _name_settings(cls, keys: tuple[str, ...]) -> tuple[str, ...]:
        if not set(keys) <= set(Settings.model_fields):
            raise ValueError("not a setting")
        return keys

    @field_validator("presets", mode="before")
    @classmethod
    def _parse_presets(cls, value: object) -> object:
        if not isinstance(value, Mapping):
            return value
        return {
            name: _parse(Settings, preset, f"tofu-config.presets.{name}.")
            for name, preset in value.items()
        }

    @classmethod
    def parse(cls, values: object) -> Self:
        return _parse(cls, values, "tofu-config.")

    def for_request(self, model: str | None, extra_args: Mapping[str, object] | None) -> Settings:
        """A request's settings over its model's preset, over the server's default."""
        asked = {
            key.removeprefix(REQUEST_PREFIX): value
            for key, value in (extra_args or {}).items()
            if key.startswith(REQUEST_PREFIX)
        }
        for key in asked:
            if key not in self.allow:
                allowed = ", ".join(REQUEST_PREFIX + name for name in self.allow) or "none"
                problem = "is not allowed here" if key in Config.model_fields else "is no setting"
                raise SettingError(REQUEST_PREFIX + key[:64], f"{problem}; allowed: {allowed}")
        layers = [self, self.presets.get(model or ""), _parse(Settings, asked, REQUEST_PREFIX)]
        return Settings.model_validate(merge([layer.chosen() for layer in layers if layer]))


def merge(layers: list[dict[str, object]]) -> dict[str, object]:
    """Later layers win, and one that names a rule drops the earlier layers' rule.

    Presets add up, and those of one name are layered in the same way.
    """
    merged: dict[str, object] = {}
    for layer in layers:
        if any(key in layer for key in RULE_KEYS):
            merged = {key: value for key, value in merged.items() if key not in RULE_KEYS}
        for key, value in layer.items():
            merged[key] = _merge_presets(merged.get(key), value) if key == "presets" else value
    return merged


def _merge_presets(earlier: object, later: object) -> object:
    if not (isinstance(earlier, dict) and isinstance(later, dict)):
        return later
    both = {
        name: merge([earlier[name], preset])
        for name, preset in later.items()
        if isinstance(preset, dict) and isinstance(earlier.get(name), dict)
    }
    return earlier | later | both


_Parsed = TypeVar("_Parsed", bound=Settings)


def _parse(kind: type[_Parsed], values: object, prefix: str) -> _Parsed:
    if not isinstance(values, Mapping):
        raise SettingError(prefix[:-1], f"must be a table of settings, not {values!r:.64}")
    try:
        parsed = kind.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        if isinstance(inner := first.get("ctx", {}).get("error"), SettingError):
            raise inner from None
        key = str(first["loc"][0])
        if key in kind.model_fields:
            problem = f"must be {kind.model_fields[key].description}, not {values[key]!r:.64}"
        else:
            problem = f"is no setting; the settings are {', '.join(kind.model_fields)}"
        raise SettingError(prefix + key, problem) from None
    first_rule, *others = [prefix + key for key in RULE_KEYS if key in parsed.chosen()] or [""]
    if others:
        raise SettingError(first_rule, f"cannot be set together with {' and '.join(others)}")
    return parsed
