import os

import pytest

from kilnlm.cli.cache import cache as command
from kilnlm_exporter import cache
from kilnlm_runtime.errors import UsageError


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("KILNLM_CACHE", str(tmp_path))
    monkeypatch.setenv("KILNLM_CACHE_LIMIT", "35kB")
    return tmp_path


def store(number, kind="modules", size=10_000):
    cache.cached(kind, f"{number:032x}", lambda: {"data": bytes(size)})


def kept():
    return {int(entry.path.name, 16) for entry in cache.entries()}


def test_the_least_recently_used_entry_makes_room(folder):
    for number in (1, 2, 3):
        store(number)
        os.utime(folder / "modules" / f"{number:032x}", (number, number))
    store(1)
    store(4)
    assert kept() == {1, 3, 4}


def test_what_this_process_needs_stays_whatever_its_size():
    store(1)
    store(2, "converted", size=50_000)
    store(3)
    assert kept() == {2, 3}


def test_the_command_lists_and_clears_only_what_kilnlm_stored(folder, capsys):
    store(1)
    store(2, "steps")
    for name in ("notes.txt", "modules/mine.ko"):
        (folder / name).write_text("mine")
    command()
    words = " ".join(capsys.readouterr().out.split())
    assert "20.1 kB, with a limit of 35.0 kB" in words and "modules 1 10.1 kB" in words
    command(clear=True)
    assert "Removed 20.1 kB" in capsys.readouterr().out
    assert {path.name for path in folder.rglob("*") if path.is_file()} == {"notes.txt", "mine.ko"}


@pytest.mark.parametrize(
    ("text", "size"),
    [("0", 0), ("2G", 2 * 10**9), (" 1.5 gb ", 15 * 10**8), ("3MiB", 3 << 20), ("", 2 * 10**10)],
)
def test_limits_as_people_write_them(monkeypatch, text, size):
    monkeypatch.setenv("KILNLM_CACHE_LIMIT", text)
    assert cache.size_limit() == size


@pytest.mark.parametrize("text", ["lots", "-1", "1,5GB"])
def test_a_bad_limit_is_refused_before_the_work(monkeypatch, text):
    monkeypatch.setenv("KILNLM_CACHE_LIMIT", text)
    with pytest.raises(UsageError, match="such as 500MB"):
        cache.cached("modules", "0" * 32, lambda: pytest.fail("the work began"))


def test_a_cache_that_cannot_be_written_costs_only_a_warning(folder):
    (folder / "modules").touch()
    with pytest.warns(UserWarning, match="KILNLM_CACHE"):
        assert cache.cached("modules", "0" * 32, lambda: {"data": b"made"}) == {"data": b"made"}
