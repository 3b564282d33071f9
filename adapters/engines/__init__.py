"""Inference engines. An engine takes prompt token ids and a grammar, and generates token ids."""
