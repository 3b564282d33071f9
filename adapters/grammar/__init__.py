"""Builds llguidance grammars from JSON Schemas, and computes their token masks."""
