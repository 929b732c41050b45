import json
import time
from typing import Annotated

import typer

from kilnlm_runtime.cli import generation as shared
from kilnlm_runtime.cli import texts as many
from kilnlm_runtime.cli.terminal import notice


def embed(
    command: typer.Context,
    source: shared.Source,
    texts: Annotated[list[str] | None, typer.Argument(metavar="[TEXT]...", help="The texts.")] = None,
    file: many.Lines = None,
    truncate: many.Truncate = False,
    prompt_name: Annotated[
        str | None, typer.Option(help="One of the model's prompts, such as query, to put before each text.")
    ] = None,
    context: many.Context = None,
    target: shared.Target = None,
    threads: shared.Threads = None,
) -> None:
    """Print a vector for each text, as a line of JSON."""
    texts = many.given_texts(texts, file, "texts")
    model = shared.load(locals())
    started = time.perf_counter()
    with many.counting("Embedding", len(texts)) as advance:
        vectors = model.embed(texts, truncate, prompt_name=prompt_name, progress=advance)
    notice(f"texts: {len(texts)}, in {time.perf_counter() - started:.1f} s", "dim")
    for vector in vectors:
        print(json.dumps(vector.tolist()))
