import io
import sys

import pytest

from kilnlm.cli import main


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs the command in this process, and returns its exit status, stdout and stderr."""

    def command(*arguments, stdin=b""):
        monkeypatch.setattr("warnings.showwarning", None)  # so that the command's own is undone
        monkeypatch.setattr(sys, "argv", ["kilnlm", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin))))
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    return command
