"""Model sources: checkpoints, GGUF files, LoRA adapters and models that are already in memory."""
