"""Runs a file of requests in OpenAI's Batch format."""
