from kilnlm_runtime.cli.terminal import console, notice, printable, write_generated

__all__ = ["console", "notice", "printable", "write_generated"]
