"""Turn a Llama-family GGUF file into IREE artifacts, and generate text from them."""
