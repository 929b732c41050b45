"""`kilnlm cache`."""

from typing import Annotated

import typer


def cache(clear: Annotated[bool, typer.Option("--clear", help="Delete all of it.")] = False) -> None:
    """List what the cache folder holds, or clear it."""
    from rich.filesize import decimal

    from kilnlm_exporter.cache import KINDS, cache_folder, entries, remove, size_limit

    stored = entries()
    total = decimal(sum(entry.size for entry in stored))
    if clear:
        for entry in stored:
            remove(entry)
        print(f"Removed {total} from {cache_folder()}.")
        return
    print(f"{cache_folder()}: {total}, with a limit of {decimal(size_limit())} (KILNLM_CACHE_LIMIT)")
    for kind, meaning in KINDS.items():
        sizes = [entry.size for entry in stored if entry.kind == kind]
        print(f"  {kind:10}{len(sizes):5}{decimal(sum(sizes)):>12}  {meaning}")
