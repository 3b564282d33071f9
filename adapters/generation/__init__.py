"""Runs a request on a model: prepare, generate, parse, validate, retry."""
