"""`kilnlm tune`."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from kilnlm_runtime.cli.terminal import notice
from kilnlm_runtime.errors import UsageError


def tune(
    bundle: Annotated[Path, typer.Argument(help="The bundle's folder.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The schedule to write.")] = Path(
        "schedule.json"
    ),
    target: Annotated[str | None, typer.Option(help="The module to tune. By default, the best here.")] = None,
    rows: Annotated[
        list[str] | None, typer.Option(help="Tune only steps of 1, 2-8 or 9+ rows. Repeatable.")
    ] = None,
    trial: Annotated[
        list[str] | None,
        typer.Option("--try", help="Try only this, such as tile=128,prefetch=0. Repeatable."),
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Timings of each candidate.")] = 7,
    threads: Annotated[int | None, typer.Option(help="CPU threads. By default, one a core.")] = None,
    build: Annotated[
        Path | None, typer.Option(help="Only compile the candidates, into this new folder.")
    ] = None,
    built: Annotated[
        Path | None, typer.Option("--from", help="Only time the candidates in this folder.")
    ] = None,
) -> None:
    """Search for a schedule that is faster on this machine."""
    from kilnlm_runtime.bundle.folder import Bundle
    from kilnlm_runtime.bundle.manifest import MANIFEST_FILE
    from kilnlm_runtime.engine.loading import choose_target
    from kilnlm_toolchain.bundles.atomic import atomic_file, atomic_folder
    from kilnlm_toolchain.ir.schedule import ROWS, encode_schedule
    from kilnlm_toolchain.tuning.candidates import build_candidates
    from kilnlm_toolchain.tuning.search import search

    if unknown := set(rows or ()) - set(ROWS):
        raise UsageError(f"--rows cannot be {unknown.pop()!r}. Choose from: {', '.join(ROWS)}.")
    if built and (build or rows or trial or target):
        raise UsageError("--from times what was built. Give --target, --rows and --try with --build instead.")
    opened = Bundle(bundle)
    classes, trials = [m for m in ROWS if m in (rows or ROWS)], [_settings(text) for text in trial or ()]
    if build:
        if build.exists():
            raise UsageError(f"{build} exists already. Name a new folder.")
        names = list(opened.manifest.targets)  # this machine need not be able to run the only target
        target = target or (names[0] if len(names) == 1 else choose_target(opened))
        with atomic_folder(build) as folder:
            build_candidates(opened, target, folder, classes, trials, notice)
        notice(f"Wrote {build}. Time it with `kilnlm tune {bundle} --from {build}`.")
        return
    if output.is_dir() or output.resolve() in [
        (bundle / n).resolve() for n in [*opened.manifest.files, MANIFEST_FILE]
    ]:
        raise UsageError(f"{output} is a folder, or part of the bundle. Name another file with -o.")
    with atomic_file(output) as partial, tempfile.TemporaryDirectory() as scratch:
        if built is None:
            build_candidates(opened, choose_target(opened, target), Path(scratch), classes, trials, notice)
        schedule, kept = search(opened, built or Path(scratch), threads, rounds, notice)
        partial.write_bytes(encode_schedule(schedule))
    if kept:
        notice("Kept:\n" + "\n".join(f"  {each}" for each in kept))
        notice(f"Wrote {output}. Use it with `kilnlm recompile {bundle} --schedule {output}`.")
    else:
        notice(f"No candidate gained enough, so the defaults stay. Wrote {output}, with no new rule.")


def _settings(text: str) -> dict[str, int | str]:
    pairs = [part.partition("=") for part in text.split(",")]
    if not all(key and value for key, _, value in pairs):
        raise UsageError(f"--try cannot be {text!r}. Write settings as in tile=128,prefetch=0.")
    return {
        key.strip(): int(value) if value.strip().isdecimal() else value.strip() for key, _, value in pairs
    }
