"""The parameters of the confidence estimate and the decision policy, and the files that store them."""

import math
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from ...engines.base import ModelConfig, WeightsDigest
from ...errors import InvalidRequest

_MAX_FILE_BYTES = 2**20
_BUILT_IN_DIRECTORY = Path(str(files(__package__))) / "profiles"
_DEFAULT_PROFILE_NAME = "default.json"

# The coefficients of a logistic regression, by feature name. "bias" is the intercept.
Weights = dict[str, Annotated[FiniteFloat, Field(ge=-1000, le=1000)]]
_Probability = Annotated[float, Field(ge=0, le=1)]


class Thresholds(BaseModel, frozen=True, extra="forbid"):
    """The decision policy. With the defaults, it changes no reply."""

    min_requested: _Probability = 0  # below this, the call is withheld and the model answers in text
    min_requested_after_result: _Probability = 0  # the same, when the last message is a tool result
    min_provided: _Probability = 0  # below this, the user is asked for a required value
    min_optional: _Probability = 0  # below this confidence, an unmentioned optional argument is omitted
    min_added: _Probability = 1  # above this confidence, an argument that the model left out is added


class Classifiers(BaseModel, frozen=True, extra="forbid"):
    provided: Weights = {}  # that the conversation determines a required argument's value
    argument: Weights = {}  # that an argument is correct
    requested: Weights = {}  # that the conversation asks for the call's tool now
    call: Weights = {}  # that the call is correct


class Profile(BaseModel, frozen=True, extra="forbid"):
    """The content of a profile file. docs/confidence.md describes it."""

    format_version: Literal[1]
    model: str | None = None  # None allows every model
    weights_digest: WeightsDigest | None = None
    thresholds: Thresholds = Thresholds()
    classifiers: Classifiers = Classifiers()

    def matches_model(self, model_config: ModelConfig) -> bool:
        """Compare the weights if both sides know them, and otherwise the names."""
        if self.weights_digest and model_config.weights_digest:
            return self.weights_digest.matches_digest(model_config.weights_digest)
        return self.model is None or self.model.casefold() == model_config.name.casefold()

    def save_file(self, path: str | Path) -> None:
        Path(path).write_text(self.model_dump_json(indent=1) + "\n", encoding="utf-8")


def predict_probability(weights: Weights, features: Mapping[str, float]) -> float:
    log_odds = weights.get("bias", 0) + sum(weights.get(name, 0) * value for name, value in features.items())
    return (1 + math.tanh(log_odds / 2)) / 2  # the logistic function, without overflow


def load_profile(path: str | Path) -> Profile:
    """Read a profile file, or raise InvalidRequest."""
    path = Path(path).expanduser()
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise InvalidRequest(f"{path} exceeds 1 MB, so it is not a profile.", param="profile")
        return Profile.model_validate_json(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        problem = error.strerror
    except UnicodeDecodeError:
        problem = "it is not UTF-8 text"
    except ValidationError as error:
        issue = error.errors()[0]
        problem = ": ".join(filter(None, [".".join(map(str, issue["loc"])), issue["msg"]]))
    raise InvalidRequest(
        f"Cannot read the profile {path}: {problem}. `surecall tune` writes a profile.", param="profile"
    )


def load_configured_profile(option: str | Path | None) -> Profile | Literal["off"] | None:
    """Read the file that the `profile` option names, if it names one."""
    if option is None:
        return None
    return "off" if option == "off" else load_profile(option)


def serialize_configured_profile(option: str | Path | None) -> str:
    """Return text that changes with the content of the `profile` option, or "" if the option is unset."""
    profile = load_configured_profile(option)
    return profile.model_dump_json(exclude_defaults=True) if isinstance(profile, Profile) else profile or ""


@cache
def load_default_profile() -> Profile:
    """Return the profile for a model that has none of its own."""
    return load_profile(_BUILT_IN_DIRECTORY / _DEFAULT_PROFILE_NAME)


def select_profile(configured: Profile | Literal["off"] | None, model_config: ModelConfig) -> Profile:
    """Return the profile that applies to a model. Raise InvalidRequest if `configured` is another model's."""
    if isinstance(configured, Profile):
        if not configured.matches_model(model_config):
            raise InvalidRequest(
                f"The profile was fitted for {configured.model!r}, and {model_config.name!r} has other "
                "weights. Run `surecall tune` for this model, or omit `profile`.",
                param="profile",
            )
        return configured
    matching = (profile for profile in load_model_profiles() if profile.matches_model(model_config))
    profile = next(matching, load_default_profile())
    # A script says what the reply must be, so only a configured profile may withhold its calls.
    if configured == "off" or not model_config.enforces_grammar:
        return profile.model_copy(update={"thresholds": Thresholds()})
    return profile


@cache
def load_model_profiles() -> list[Profile]:
    paths = sorted(_BUILT_IN_DIRECTORY.glob("*.json"))
    return [load_profile(path) for path in paths if path.name != _DEFAULT_PROFILE_NAME]
