"""Engines that run on vLLM, in process or over HTTP."""
