"""A GGUF file's vocabulary, as a tokenizer."""
