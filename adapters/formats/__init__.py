"""Prompt rendering and output parsing for each model family."""
