from pathlib import Path
from typing import Annotated

import typer

from kilnlm_runtime.cli.terminal import console, printable
from kilnlm_runtime.cli.text_input import read_text


def verify(
    bundle: Annotated[Path, typer.Argument(help="The bundle's folder.")],
    source: Annotated[
        str | None,
        typer.Option(help="The GGUF that it was exported from. By default, it is looked for nearby."),
    ] = None,
    against: Annotated[str | None, typer.Option(help="Also compare with `llama.cpp`.")] = None,
    target: Annotated[
        str | None, typer.Option(help="The module to check. By default, the best for this machine.")
    ] = None,
    tokens: Annotated[int, typer.Option(help="How many positions to compare.")] = 128,
    text: Annotated[
        Path | None, typer.Option(help="A file of text to compare on, in place of the built-in one.")
    ] = None,
    threads: Annotated[int | None, typer.Option(help="CPU threads for the module.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    long: Annotated[int | None, typer.Option(help="The length of the long context; 0 for none.")] = None,
    lora: Annotated[
        list[str] | None,
        typer.Option(help="An adapter that it was exported with, if not nearby. Repeatable."),
    ] = None,
    draft: Annotated[
        str | None, typer.Option(help="The head that it was exported with, if not nearby.")
    ] = None,
    mmproj: Annotated[Path | None, typer.Option(help="The projector of its tower, if not nearby.")] = None,
) -> None:
    """Check a bundle's files, and compare its module with a float reference."""
    import json

    import msgspec

    from kilnlm_exporter.verify.checks import TEXT, verify

    console.print("Verifying...")
    sample = read_text(text) if text else TEXT
    report = verify(bundle, source, against, target, tokens, threads, sample, long, lora or (), draft, mmproj)
    if as_json:
        print(json.dumps({"passed": report.passed} | json.loads(msgspec.json.encode(report)), indent=2))
    else:
        width = max(len(check.name) for check in report.checks)
        lines = [f"{'ok' if c.passed else 'FAILED':6}  {c.name:{width}}  {c.detail}" for c in report.checks]
        lines += report.notes
        if report.first_departure:
            lines.append(f"The first part to depart from the reference is {report.first_departure}.")
        compared = f"against {report.source}" if report.source else "with no reference"
        lines.append(f"{'Passed' if report.passed else 'Failed'}: target {report.target}, {compared}.")
        print(printable("\n".join(lines)))
    if not report.passed:
        raise typer.Exit(1)
