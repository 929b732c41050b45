"""The `kilnlm` command. Each subcommand is a function in the module of the same name.

Those modules are all imported at every start, so they keep heavy imports inside their functions.
"""

import importlib
import io
import os
import signal
import sys
import warnings
from typing import Annotated, Any

import typer

from kilnlm.cli.terminal import console, notice, printable
from kilnlm_runtime.errors import KilnError, UsageError

__all__ = ["console", "main", "notice", "printable"]

# In the order of the help page.
COMMANDS: list[str] = [
    "export",
    "generate",
    "chat",
    "serve",
    "bench",
    "tune",
    "convert",
    "inspect",
    "verify",
    "recompile",
    "android",
]


def main() -> None:
    warnings.showwarning = _show_warning
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            _build_app()(prog_name="kilnlm")
        finally:
            sys.stdout.flush()  # here, a closed pipe or a full disk can still be reported
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        _drop_stdout()
        sys.exit(128 + signal.SIGPIPE)
    except (KilnError, OSError) as error:
        notice(f"error: {error}", "red")
        _drop_stdout()
        sys.exit(2 if isinstance(error, UsageError) else 1)


def _build_app() -> typer.Typer:
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_common_options)
    for name in COMMANDS:
        app.command(name)(getattr(importlib.import_module(f"kilnlm.cli.{name}"), name))
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"kilnlm {version('kilnlm')} (IREE {version('iree-base-runtime')})")
        raise typer.Exit


def _common_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Turn a Llama-family GGUF file into IREE artifacts, and generate text from them."""


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    notice(f"warning: {message}", "yellow")


def _drop_stdout() -> None:
    """Python flushes stdout again at exit, and would print a traceback if that still fails."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
