"""Derives a model's output format from its chat template, by comparing renderings."""
