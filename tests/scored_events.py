"""Replaces the confidences of the pipeline with fixed ones, for tests of the layers above it."""

from contextlib import closing
from dataclasses import replace

from surecall.generation import pipeline
from surecall.generation.events import ChoiceFinished, ScoredCall, ToolCalls, WithheldCall


def patch_confidences(monkeypatch, confidence=0.87654, withheld_call=None, withheld_arguments=()):
    """Give each call `confidence`, and report `withheld_call` in each choice as lacking its `city`."""
    generate_choices = pipeline._generate_choices
    withheld_calls = ()
    if withheld_call:
        scored = ScoredCall(withheld_call, 0.123456, {"city": 0.2})
        withheld_calls = (WithheldCall(scored, "missing_value", ("city",)),)

    def generate_scored_choices(*arguments):
        scored_calls = ()
        with closing(generate_choices(*arguments)) as events:
            for event in events:
                if isinstance(event, ToolCalls):
                    scored_calls = tuple(
                        ScoredCall(call, confidence, {"city": 0.99999}, withheld_arguments)
                        for call in event.calls
                    )
                if isinstance(event, ChoiceFinished):
                    yield replace(event, scored_calls=scored_calls, withheld_calls=withheld_calls)
                    scored_calls = ()
                else:
                    yield event

    monkeypatch.setattr(pipeline, "_generate_choices", generate_scored_choices)
