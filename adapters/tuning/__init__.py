"""Fits a model's profile to a set of cases."""

from ..generation.decision.profile import Profile, load_profile
from .runner import tune_profile
from .validation import TuningResult

__all__ = ["Profile", "TuningResult", "load_profile", "tune_profile"]
