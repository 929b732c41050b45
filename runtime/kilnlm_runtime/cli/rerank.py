import json
from typing import Annotated

import typer

from kilnlm_runtime.cli import generation as shared
from kilnlm_runtime.cli import texts as many
from kilnlm_runtime.cli.terminal import write_generated


def rerank(
    command: typer.Context,
    source: shared.Source,
    query: Annotated[str, typer.Argument(help="What the documents should answer.")],
    documents: Annotated[
        list[str] | None, typer.Argument(metavar="[DOCUMENT]...", help="The documents.")
    ] = None,
    file: many.Lines = None,
    top: Annotated[int | None, typer.Option(min=1, help="Print only so many of the best.")] = None,
    truncate: many.Truncate = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each document.")] = False,
    context: many.Context = None,
    target: shared.Target = None,
    threads: shared.Threads = None,
) -> None:
    """Print documents with their scores for a query, the best first."""
    documents = many.given_texts(documents, file, "documents")
    model = shared.load(locals())
    with many.counting("Reranking", len(documents)) as advance:
        scores = model.rerank(query, documents, truncate, progress=advance).tolist()
    for index in sorted(range(len(scores)), key=lambda index: -scores[index])[:top]:
        if as_json:
            print(json.dumps({"index": index, "score": scores[index], "text": documents[index]}))
        else:
            write_generated(f"{scores[index]:.4f}\t{documents[index]}\n")
