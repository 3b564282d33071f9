"""Keeps a value that the user requested, and that the schema forbids, from being replaced by another."""
