"""GGUF in; traced graphs and packed parameters out."""
