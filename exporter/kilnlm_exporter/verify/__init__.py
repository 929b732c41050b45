"""Checking and describing bundles and GGUF files."""
