"""The HTTP server: the protocol handlers behind access checks, request limits, metrics and logging."""
