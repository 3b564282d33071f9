"""Wire protocols. Each converts its request to a `GenerationRequest`, and generation events to a response."""
