"""`kilnlm bench`."""

from pathlib import Path
from typing import Annotated

import typer

from kilnlm_runtime.cli.image_input import read_bytes
from kilnlm_runtime.cli.terminal import console, notice, printable
from kilnlm_runtime.errors import NumericalError, UsageError

_CHECKED_TOKENS = 24


def bench(
    bundle: Annotated[Path, typer.Argument(help="The bundle's folder.")],
    against: Annotated[
        str | None, typer.Option(help="Alternate with `llama.cpp` on the source GGUF.")
    ] = None,
    source: Annotated[
        str | None, typer.Option(help="The bundle's GGUF. By default, it is looked for nearby.")
    ] = None,
    prompt: Annotated[int, typer.Option(help="Tokens to prefill.")] = 256,
    tokens: Annotated[int, typer.Option(help="Tokens to decode.")] = 128,
    depth: Annotated[int, typer.Option(help="Tokens already in the cache.")] = 0,
    texts: Annotated[int, typer.Option(min=1, help="Texts for an encoder, in place of those three.")] = 64,
    image: Annotated[Path | None, typer.Option(help="Time the first token after this image instead.")] = None,
    draft: Annotated[
        str | None, typer.Option(help="The head that it was exported with, if not nearby.")
    ] = None,
    mmproj: Annotated[Path | None, typer.Option(help="The projector of its tower, if not nearby.")] = None,
    rounds: Annotated[int, typer.Option(help="Repeats, of which the median counts.")] = 5,
    target: Annotated[str | None, typer.Option(help="The module to time. By default, the best here.")] = None,
    threads: Annotated[int | None, typer.Option(help="CPU threads. By default, one a core.")] = None,
    profile: Annotated[bool, typer.Option("--profile", help="Show the time in each kernel.")] = False,
    plot: Annotated[Path | None, typer.Option(help="Draw the rates into this PNG, SVG or PDF file.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Check a bundle's results, then time its decoding and prefill, its encoding, or an image."""
    import msgspec

    from kilnlm_exporter.verify.checks import LONG_CONTEXT, PEER, verify
    from kilnlm_exporter.verify.tower import projector_of
    from kilnlm_runtime.bundle.folder import Bundle
    from kilnlm_runtime.images.album import text_only
    from kilnlm_toolchain.benchmark import encoding, report, seeing
    from kilnlm_toolchain.benchmark.measure import Workload, check_workload, measure

    if against not in (None, PEER):
        raise UsageError(f"Cannot time against {against!r}. The only choice is {PEER}.")
    if plot:
        report.check_plot(plot)
    opened, workload = Bundle(bundle), Workload(prompt, tokens, depth, rounds)
    encodes, data = opened.manifest.model.task != "generate", read_bytes(image) if image else None
    if image and not opened.manifest.vision:
        raise text_only(opened.manifest.model.name)
    if not encodes and not image:
        check_workload(opened, workload)
    elif plot or rounds < 1:
        raise UsageError(
            "An encoder's or an image's benchmark draws no --plot, and needs --rounds of at least 1."
        )
    with console.status("Checking"):
        long = min(LONG_CONTEXT, workload.positions)  # the reference takes minutes for more than is timed
        checked = verify(
            bundle,
            source,
            target=target,
            tokens=_CHECKED_TOKENS,
            threads=threads,
            long=long,
            draft=draft,
            mmproj=mmproj,
        )
    if not checked.passed:
        failures = "; ".join(f"{check.name}: {check.detail}" for check in checked.checks if not check.passed)
        raise NumericalError(f"The bundle is wrong, so it was not timed ({failures}). Run `kilnlm verify`.")
    if against and checked.source is None:
        raise UsageError(
            f"{PEER} needs the bundle's GGUF file, {opened.manifest.source.name}. Give --source."
        )
    for note in checked.notes:
        notice(note, "yellow")
    with console.status("Timing"):
        peer = Path(checked.source) if against and checked.source else None
        if data is not None:
            files = (peer, own) if peer and (own := mmproj or projector_of(opened, peer)) else None
            waits = seeing.measure_seeing(opened, checked.target, threads, data, rounds, files)
            figures, text = msgspec.json.encode(waits), seeing.describe(waits)
        elif encodes:
            rates = encoding.measure_encoder(opened, checked.target, threads, texts, rounds, peer, profile)
            figures, text = msgspec.json.encode(rates), encoding.describe(rates)
        else:
            found = measure(opened, checked.target, threads, workload, peer, profile)
            figures, text = msgspec.json.encode(found), report.describe(found)
    print(msgspec.json.format(figures.decode()) if as_json else printable(text))
    if plot:
        report.plot({found.model: found}, plot)
