"""`kilnlm list`."""

import time

from kilnlm_runtime.cli.terminal import notice, printable
from kilnlm_runtime.errors import BundleError


def list() -> None:
    """List the models that were pulled."""
    from rich.filesize import decimal

    from kilnlm_runtime.bundle.folder import Bundle
    from kilnlm_runtime.pulled import pulled

    if not (models := pulled()):
        return notice("No model has been pulled. Run `kilnlm pull MODEL`.")
    rows = [("NAME", "SIZE", "PULLED", "TASK", "TARGETS")]
    for name, folder in models.items():
        try:
            bundle = Bundle(folder)
            size, task = decimal(bundle.size), str(bundle.manifest.model.task)
            targets = ", ".join(bundle.manifest.targets)
        except BundleError as error:
            size, task, targets = "", "", str(error)
        rows.append(
            (name, size, time.strftime("%Y-%m-%d", time.localtime(folder.stat().st_mtime)), task, targets)
        )
    width = max(len(row[0]) for row in rows)
    for name, size, day, task, targets in rows:
        print(printable(f"{name:{width}}  {size:>9}  {day:10}  {task:8}  {targets}"))
