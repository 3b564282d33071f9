"""One module per CLI command. Slow imports are deferred to keep `surecall --help` fast."""
