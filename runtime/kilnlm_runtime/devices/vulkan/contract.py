"""What a Vulkan module and its device agree on, besides `kilnlm_runtime.bundle.abi`."""

from typing import NamedTuple

from kilnlm_runtime.bundle import abi
from kilnlm_runtime.bundle.ngrams import NGrams


class Matrices(NamedTuple):
    """Cooperative matrices of `size` by `size` halves, which are summed as floats."""

    size: int
    subgroup: int


MATRICES = (Matrices(16, 32), Matrices(16, 64), Matrices(8, 8))  # those that a module has shaders for
# A module cannot ask for their sizes. Of this parameter's four i32, the first is 1 + an index into MATRICES.
# The archive has 0, for none, and the runtime puts the device's in front of it.
MATRICES_PARAMETER = "matrices"
HOST = "kilnlm"  # the module whose `look_up(mailbox, rows)` fills an `abi.Mailbox`


def mailbox_bytes(table: NGrams | None, chunk: int) -> int:
    if not table:
        return abi.Mailbox.TOKENS
    return abi.mailbox_rows_at(chunk, len(table.multipliers)) + chunk * len(table.sizes) * table.row_bytes
