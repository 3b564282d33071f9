"""Speculative decoding: proposes token trees that one forward pass verifies.

The probabilities here are heuristic. They select what is drafted, and never change the sampled tokens.
"""
