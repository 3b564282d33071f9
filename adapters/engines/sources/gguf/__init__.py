"""Locates GGUF files, and converts their contents to a transformers config, tokenizer and weights."""
