"""Scores each call, and decides whether to return it, to ask for a value, or to answer in text."""
