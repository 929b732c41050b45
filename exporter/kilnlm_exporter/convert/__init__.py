"""Names, the hub and checkpoints in; a GGUF file out."""
