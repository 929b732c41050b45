"""The table of n-grams on the disk, and its mailbox. A thread stands in for a GPU's kernel."""

import gc
import mmap
import os
import threading
import time

import numpy as np
import psutil
import pytest

from kilnlm_runtime.bundle import abi
from kilnlm_runtime.bundle.ngrams import NGrams
from kilnlm_runtime.devices.mailbox import Mailbox
from kilnlm_runtime.devices.ngrams import NGramFile
from kilnlm_runtime.errors import BundleError, DeviceError
from kilnlm_toolchain.backends.interface import Parameter
from kilnlm_toolchain.weights.archive import write_archive

SIZES = (10007, 10009, 10037, 10039)
STARTS = tuple(sum(SIZES[:head]) for head in range(4))
TABLE = NGrams("table", sum(SIZES), 160, "BF16", (2**62 // 300 + 1, 987654321987, 1234567891), STARTS, SIZES)
ROWS = np.random.default_rng(0).integers(0, 256, (TABLE.rows, TABLE.row_bytes), np.uint8)
CHUNK = 64


@pytest.fixture
def archive(tmp_path):
    write_archive(tmp_path / "ngrams.irpa", [Parameter(abi.NGRAM_PARAMETER, TABLE.size, [ROWS])])
    return tmp_path / "ngrams.irpa"


@pytest.fixture
def mailbox(archive):
    mailbox = Mailbox(NGramFile(archive, TABLE, CHUNK), lambda size: np.full(size, 255, np.uint8))
    yield mailbox
    mailbox.close()


def indices(recent):
    first, second, third = (token * by for token, by in zip(recent, TABLE.multipliers, strict=True))
    hashes = [first ^ second] * 2 + [first ^ second ^ third] * 2
    return [start + hash % size for start, hash, size in zip(STARTS, hashes, SIZES, strict=True)]


def ask(mailbox, recent, count=None):
    """As a kernel does."""
    words = mailbox.memory.view(np.int32)
    words[abi.Mailbox.TOKENS // 4 :][: recent.size] = recent.ravel()
    words[abi.Mailbox.ASKED // 4], deadline = count or len(recent), time.monotonic() + 10
    while words[abi.Mailbox.ASKED // 4]:
        assert time.monotonic() < deadline
        time.sleep(1e-5)
    return mailbox.memory[abi.mailbox_rows_at(CHUNK, 3) :].reshape(CHUNK, 4, -1)[: len(recent)]


@pytest.mark.parametrize("cold", [False, True])
def test_each_request_of_a_call_gets_its_rows(mailbox, monkeypatch, cold):
    monkeypatch.setattr("kilnlm_runtime.devices.ngrams._COLD_SECONDS", 0 if cold else 1)
    rng = np.random.default_rng(1)
    for _ in range(3):
        with mailbox.answering():
            for count in (1, CHUNK, 4, 1):
                recent = rng.integers(0, 300, (count, 3), np.int32)
                assert np.array_equal(ask(mailbox, recent), ROWS[[indices(row) for row in recent.tolist()]])


def test_a_failure_frees_the_kernel_and_ends_only_its_call(mailbox):
    recent = np.array([[1, 2, 3]], np.int32)
    with pytest.raises(DeviceError, match="asked for 65 rows"), mailbox.answering():
        ask(mailbox, recent, CHUNK + 1)
    with mailbox.answering():
        assert np.array_equal(ask(mailbox, recent)[0], ROWS[indices([1, 2, 3])])


def test_the_thread_sleeps_between_calls_and_ends_with_its_mailbox(archive):
    others = set(threading.enumerate())
    mailbox = Mailbox(NGramFile(archive, TABLE, CHUNK), lambda size: np.zeros(size, np.uint8))
    (thread,) = set(threading.enumerate()) - others
    with mailbox.answering():
        ask(mailbox, np.ones((1, 3), np.int32))
    time.sleep(0.05)
    mailbox.memory[abi.Mailbox.ASKED] = 1
    time.sleep(0.05)
    assert mailbox.memory[abi.Mailbox.ASKED] == 1
    mailbox.close()
    thread.join(10)
    assert not thread.is_alive()


def test_a_prompts_rows_are_fetched_unless_a_sample_is_in_memory(archive, monkeypatch):
    monkeypatch.setattr("kilnlm_runtime.devices.ngrams._FAULTS_SECONDS", 0)
    ngrams, tokens = NGramFile(archive, TABLE, CHUNK), list(range(100, 160))
    touched = []
    ngrams._bytes = type("Spy", (), {"take": lambda _, places: touched.extend(places.ravel().tolist())})()
    ngrams.fetch(np.array(tokens, np.int32))
    wanted = [row for at in range(2, 60) for row in indices(tokens[at - 2 : at + 1][::-1])]
    ends = [row * TABLE.row_bytes + byte for row in wanted for byte in (0, TABLE.row_bytes - 1)]
    assert {place // mmap.PAGESIZE for place in touched} == {place // mmap.PAGESIZE for place in ends}
    touched.clear()
    monkeypatch.setattr("kilnlm_runtime.devices.ngrams._FAULTS_SECONDS", 10)
    ngrams.fetch(np.array(tokens, np.int32))
    assert 0 < len(touched) < len(tokens)


def test_the_table_is_mapped_until_it_is_dropped_and_a_write_is_noticed(archive):
    def mapped():
        return [each for each in psutil.Process().memory_maps() if each.path == str(archive)]

    ngrams = NGramFile(archive, TABLE, CHUNK)
    assert mapped()[0].rss < TABLE.size / 4
    os.truncate(archive, 4096)
    with pytest.raises(BundleError, match="was written to"), ngrams.unchanged():
        pass
    del ngrams
    gc.collect()
    assert not mapped()
