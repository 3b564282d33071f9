"""The in-process inference engine, built on transformers and torch."""
