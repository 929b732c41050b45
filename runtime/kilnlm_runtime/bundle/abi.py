"""The calling convention of a module, the same on every target. `docs/bundles.md` describes it in full.

`rows` is a tensor<3x?xi32>: each column is one (token, slot, position). Rows of one slot come in order of
position, and every earlier position of that slot is in the cache or in the same call.
`state` is a tensor<?xi8>, updated in place and handed back. `kilnlm_runtime.bundle.state` gives its layout.

    redecode(tensor<1xSEQxi32>) -> tensor<SEQxi32>
    redecode_cached(tensor<1xSEQxi32>) -> tensor<SEQxi32>        the same up to the text's end, from a cache
    generate(prompt: tensor<?xi32>, budget: i32) -> tensor<?xi32>
    lean_redecode, lean_generate            on a GPU: the same, with a lean state

    new_state(slots: i32) -> state          each slot has its pages for the manifest's `model.context`
    new_lean_state(slots: i32) -> state     on a GPU: with no scratch for GEMMs, so slower for many rows
    new_pool(units: i32, lean: i32) -> state                     it ends in a pool, of which nothing is mapped
    map_pages(table: tensor<?x?x?xi32>, state) -> state
    copy_pages(source: state, from: i32, to: i32, units: i32, state) -> state    `source` may be `state`

    choose(rows, skip: i32, steps: i32, stop: tensor<16xi32>, records: tensor<?x?xi32>,
           masks: tensor<?x?xi32>, alternatives: i32, state) -> (tensor<?x?x?xi32>, tensor<1xi32>, state)
        A token for each row but the first `skip`, as [steps, rows - skip, words], and the steps taken.
        Several steps need a `skip` of 0 and a slot for each row. They end early after a step in which any
        row gave a token in `stop`, or a negative one.
        `records` has a line for each chosen row (see `SamplingField`). With fewer words, all are greedy.
        `masks` has a line of ceil(VOCAB / 32) words for each, with a bit set for each token that is allowed.
        With any other shape, all are.
        With `alternatives` below 0 a token is one word. Otherwise its log-probability follows it, and then
        so many of the likeliest (token, log-probability).
    prefill(rows, state) -> (tensor<1xi32>, state)               the last row's greedy successor
    decode(rows, steps, stop, state) -> (tensor<?x?xi32>, tensor<1xi32>, state)     `choose`, greedy
    sample(rows, steps, stop, records, state)                    the same, sampled
    logits(rows, skip: i32, state) -> (tensor<?xVOCABxf32>, state)   of all rows but the first `skip`
    hidden(rows, skip: i32, state) -> (tensor<?xWIDTHxf32>, state)   what the output matrix would multiply
    residual(rows, ops: i32, state) -> (tensor<?xWIDTHxf32>, state)  the stream after the first `ops` ops
    profile(rows, state) -> (tensor<OPSxi64>, state)             `prefill`, timed: clock ticks in each op

A model with a head of its own for drafts has these too. A draft is of the first `vocabulary` tokens.

    draft(rows, steps: i32, vocabulary: i32, state) -> (tensor<?x?xi32>, state)
        The head's greedy tokens after each of up to DRAFT_ROWS rows in different slots, as [steps, rows], for
        up to MAX_DRAFT steps. The rows are not cached, but their pages must be there.
    draft_logits(rows, state) -> (tensor<?xVOCABxf32>, state)    one such step. A further one may follow it.
    speculate(rows, steps, vocabulary, stop, records, alternatives, state) -> (tensor<?x?xi32>, state)
        What `choose` gives for the first row in `steps` steps, as [steps + 1, words]. The last line starts
        with the count of rounds that it took. In each, the head drafts the tokens of the other rows, which
        follow the first in its slot, and one step checks them. There are 2 to DRAFT_ROWS rows, and each
        needs its pages for `steps` positions.

An encoder's module has these instead. Its texts lie end to end in `tokens`, a tensor<2x?xi32> of columns
(token, segment), and `lengths` is a tensor<?xi32> with the length of each.

    encode(tokens, lengths) -> tensor<?xWIDTHxf32>               a vector or a score for each text
    new_scratch(tokens: i32) -> scratch                          for calls of up to so many tokens
    encode_ops(tokens, lengths, first: i32, end: i32, scratch) -> (tensor<?xWIDTHxf32>, scratch)
        A range of `encode`'s ops. The scratch carries the work on, and the last op's call has the result.

An image's tower is an encoder whose `encode` and `encode_ops` take `floats: tensor<?x?xf32>` after `lengths`,
with a row for each token. Its result has a row for each group of so many tokens as its step pools.
"""

from collections.abc import Iterable
from enum import IntEnum

CONVENTION = 2

MAX_SLOTS = 256  # that a page table has room for, at the longest context
MAX_THREADS = 64  # on a CPU
MAX_ALTERNATIVES = 20
MAX_DRAFT = 7  # of a model's own head
DRAFT_ROWS = MAX_DRAFT + 1
STOP_TOKENS = 16  # length of `stop`
NO_TOKEN = -1  # pads `stop`, and stands for the steps that `decode` did not take
NOT_FINITE = -2  # replaces a token whose logits were not all finite
TIMED_OUT = -3  # replaces a token when a GPU kernel gave up a bounded wait
BAD_ROW = -4  # fills the output of a call with a bad token, slot, position or record. Nothing is cached.

ENCODER_ENTRY_POINTS = ("encode", "new_scratch", "encode_ops")
ENCODER_ROWS = 512  # in a call, for the best speed

PARAMETER_SCOPE = "model"
END_TOKENS_PARAMETER = "end_tokens"  # the `stop` that `generate` uses
NGRAM_PARAMETER = "ngrams"  # on a CPU, the rows of `NGrams`
MAILBOX_PARAMETER = "mailbox"  # on a GPU, in their place: the address of a `Mailbox`, as 8 bytes

COLDEST = 1e-6  # below this temperature the scaled logits would overflow, and the choice is greedy


ARITHMETIC_SHIFT = 16


class Arithmetic(IntEnum):
    """Where the plan has `answer_rows`, a call may add `arithmetic << ARITHMETIC_SHIFT` to all its slots.

    Under either of the last two, a row gives the same bits in any call, if its slot's cache has the same.
    """

    FASTEST = 0  # AS_ANSWER up to `answer_rows` rows; for more, the order of sums suits their count
    AS_PROMPT = 1
    AS_ANSWER = 2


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


class Mailbox(IntEnum):
    """Places in pinned memory of the host, through which a GPU's kernel asks for rows of `NGrams`.

    The kernel writes TOKENS, and then sets ASKED to their count of rows, which is at most the plan's `chunk`.
    The host writes the table's rows, as [row][head][bytes], from `mailbox_rows_at` on, and then clears ASKED.
    """

    ASKED = 0  # i32
    TOKENS = 128  # i32 [row][its last tokens, newest first]


def mailbox_rows_at(chunk: int, tokens: int) -> int:
    return Mailbox.TOKENS + 4 * chunk * tokens


def stop_list(tokens: Iterable[int]) -> list[int]:
    """A `stop` argument. Tokens past its length are left for the caller to watch for."""
    return [*tokens, *[NO_TOKEN] * STOP_TOKENS][:STOP_TOKENS]


def mask_words(vocab: int) -> int:
    return -(-vocab // 32)
