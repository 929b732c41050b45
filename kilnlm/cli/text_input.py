from kilnlm_runtime.cli.text_input import read_text

__all__ = ["read_text"]
