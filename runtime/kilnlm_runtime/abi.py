"""The entry points of a module, the same on every target. `docs/bundles.md` describes them in full.

`rows` is a tensor<3x?xi32>: each column is one (token, cache slot, position). Rows of one slot come in
order of position, and every earlier position of that slot is in the cache or in the same call.
`state` is a tensor<?xi8> of `scratch_bytes + slots * slot_bytes`, updated in place and handed back.

    redecode(tensor<1xSEQxi32>) -> tensor<SEQxi32>
    generate(prompt: tensor<?xi32>, budget: i32) -> tensor<?xi32>
    new_state(slots: i32) -> state
    new_lean_state(slots: i32) -> state     on a GPU: with no scratch for GEMMs, so for up to 8 rows a call
    prefill(rows, state) -> (tensor<1xi32>, state)               the last row's greedy successor
    logits(rows, skip: i32, state) -> (tensor<?xVOCABxf32>, state)   of all rows but the first `skip`
    decode(rows, steps: i32, stop: tensor<16xi32>, state) -> (tensor<?x?xi32>, tensor<1xi32>, state)
        Greedy tokens as [steps, rows], and the number of steps taken. Each row has a slot of its own.
        It ends early after a step in which any row gave a token in `stop`, or a negative one.
    sample(rows, steps: i32, stop, records: tensor<?x?xi32>, state)  `decode`, sampled; see `SamplingField`
    residual(rows, ops: i32, state) -> (tensor<?xWIDTHxf32>, state)  the stream after the first `ops` ops
    profile(rows, state) -> (tensor<OPSxi64>, state)             `prefill`, timed: clock ticks in each op
"""

from collections.abc import Iterable
from enum import IntEnum

MAX_BATCH = 8  # rows in a call to `decode`
MAX_THREADS = 64  # on a CPU
STOP_TOKENS = 16  # length of `stop`
NO_TOKEN = -1  # pads `stop`, and stands for the steps that `decode` did not take
NOT_FINITE = -2  # replaces a token whose logits were not all finite
TIMED_OUT = -3  # replaces a token when a GPU kernel gave up a bounded wait

PARAMETER_SCOPE = "model"
END_TOKENS_PARAMETER = "end_tokens"  # the `stop` that `generate` uses

COLDEST = 1e-6  # below this temperature the scaled logits would overflow, and the choice is greedy


class SamplingField(IntEnum):
    """The first words of a row's record. A float is stored as its bits.

    After them come a draw from [0, 1) for each step, the history's tokens, and (token, float) biases.
    """

    TEMPERATURE = 0
    TOP_P = 1
    MIN_P = 2
    REPETITION = 3
    PRESENCE = 4
    FREQUENCY = 5
    TOP_K = 6  # this and the rest are integers; 0 for all tokens
    PROMPT = 7  # tokens of the history that are the prompt's
    HISTORY = 8  # tokens so far, the row's own included; 0 if there are no penalties
    BIASES = 9


def stop_list(tokens: Iterable[int]) -> list[int]:
    """A `stop` argument. Tokens past its length are left for the caller to watch for."""
    return [*tokens, *[NO_TOKEN] * STOP_TOKENS][:STOP_TOKENS]
