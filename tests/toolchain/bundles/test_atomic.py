"""Replacing a file, a folder or a bundle: what survives, and what a reader sees meanwhile."""

import errno
import json
import os
import shutil
import stat
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from kilnlm_runtime.bundle import replacement
from kilnlm_runtime.bundle.replacement import read_whole
from kilnlm_runtime.errors import ExportError, UsageError
from kilnlm_toolchain.bundles.atomic import atomic_bundle, atomic_file, atomic_folder, link_or_copy
from tests.support.editions import NAMES, edition_of, write_bundle


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def bundle(tmp_path):
    return write_bundle(tmp_path / "bundle", 1)


def test_the_current_folder_stays_the_same_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for edition in (1, 2):
        write_bundle(Path(), edition)
        assert edition_of(Path()) == edition
    assert {path.name for path in Path().iterdir()} == {"manifest.json", *NAMES}


def test_a_private_bundle_stays_private(bundle):
    bundle.chmod(0o700)
    (bundle / "model.irpa").chmod(0o600)
    write_bundle(bundle, 2)
    assert (edition_of(bundle), mode(bundle), mode(bundle / "model.irpa")) == (2, 0o700, 0o600)


def test_new_things_have_the_usual_modes(bundle, tmp_path):
    with atomic_file(tmp_path / "file") as file:
        file.touch()
    (tmp_path / "plain").mkdir()
    (tmp_path / "plain/file").touch()
    assert (mode(bundle), mode(tmp_path / "file")) == (
        mode(tmp_path / "plain"),
        mode(tmp_path / "plain/file"),
    )


@pytest.mark.parametrize("name", [".", "manifest.json"])
def test_a_write_protected_bundle_is_refused_before_the_work(bundle, name):
    (bundle / name).chmod(0o555)
    with pytest.raises(ExportError, match=r"write-protected.*chmod"), atomic_bundle(bundle):
        pytest.fail("the work began")
    assert edition_of(bundle) == 1 and not any(bundle.parent.rglob(".*"))
    subprocess.run(["chmod", "-R", "u+w", bundle], check=True)
    assert edition_of(write_bundle(bundle, 2)) == 2


def test_a_file_keeps_its_mode_and_its_links_and_may_be_protected(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.touch(0o600)
    link.symlink_to(real)
    with atomic_file(link) as file:
        file.write_text("new")
    assert (real.read_text(), mode(real), link.is_symlink()) == ("new", 0o600, True)
    real.chmod(0o400)
    with pytest.raises(ExportError, match="write-protected"), atomic_file(real):
        pytest.fail("the work began")
    with pytest.raises(ExportError, match="is a folder"), atomic_file(tmp_path):
        pytest.fail("the work began")


@pytest.mark.parametrize("manifest", [None, "", '{"format_version": 1, "iree_v', '{"files": 3}'])
def test_a_bundle_with_a_damaged_manifest_can_be_exported_again(bundle, manifest):
    (bundle / "manifest.json").unlink()
    if manifest is not None:
        (bundle / "manifest.json").write_text(manifest)
    (bundle / "my.mlir").write_text("mine")
    write_bundle(bundle, 2, NAMES[:2])
    assert {path.name for path in bundle.iterdir()} == {"manifest.json", "my.mlir", *NAMES[:2]}


def test_old_files_go_and_a_users_file_is_never_overwritten(bundle):
    write_bundle(bundle, 2, NAMES[:2])
    assert not (bundle / "cpu.vmfb").exists()
    (bundle / "cpu.vmfb").write_text("mine")
    with pytest.raises(ExportError, match=r"cpu\.vmfb is not part of the bundle"):
        write_bundle(bundle, 3)
    assert (edition_of(bundle), (bundle / "cpu.vmfb").read_text()) == (2, "mine")


def test_a_manifest_cannot_have_a_file_outside_removed(bundle, tmp_path):
    (tmp_path / "outside").touch()
    listing = {"format_version": 1, "iree_version": "1", "files": dict.fromkeys([*NAMES, "../outside"])}
    (bundle / "manifest.json").write_text(json.dumps(listing))
    write_bundle(bundle, 2)
    assert (tmp_path / "outside").exists()


def test_a_reader_moves_nothing_in_from_outside(bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(replacement, "_PATIENCE_SECONDS", 0)
    other = write_bundle(tmp_path / "other", 2)
    (bundle / replacement.INCOMING).symlink_to(other)
    assert (read_whole(bundle, lambda: edition_of(bundle)), edition_of(other)) == (1, 2)


def test_files_that_are_linked_from_the_old_bundle_stay(bundle):
    with atomic_bundle(bundle) as folder:
        for name in NAMES:
            link_or_copy(bundle / name, folder / name)
        shutil.copy(bundle / "manifest.json", folder)
    assert edition_of(bundle) == 1 and not any(bundle.glob(".*"))


@pytest.mark.parametrize(
    ("code", "remedy"),
    [
        (errno.ENOSPC, "Free some disk space"),
        (errno.EACCES, "folder that you may write to"),
        (errno.EROFS, "folder that you may write to"),
        (errno.EFBIG, "larger files"),
    ],
)
@pytest.mark.parametrize("atomic", [atomic_file, atomic_folder, atomic_bundle])
def test_the_remedy_fits_the_cause(tmp_path, atomic, code, remedy):
    with pytest.raises(ExportError, match=f"{os.strerror(code)}.*{remedy}"), atomic(tmp_path / "new"):
        raise OSError(code, os.strerror(code))
    assert not any(tmp_path.iterdir())


def test_a_file_in_the_way(bundle):
    with pytest.raises(ExportError, match="Part of that path is a file"):
        write_bundle(bundle / "cpu.vmfb" / "a" / "b", 1)
    with pytest.raises(UsageError, match="exists already"), atomic_folder(bundle):
        pytest.fail("the work began")


def test_two_writes_in_one_folder_leave_each_other_alone(tmp_path):
    with atomic_file(tmp_path / "a") as first:
        first.write_text("a")
        with atomic_file(tmp_path / "b") as second:
            second.write_text("b")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "a", "b": "b"}


def test_a_reader_sees_one_whole_edition_while_two_exports_replace_it(bundle):
    def export_often(first, names):
        for edition in range(first, first + 60):
            write_bundle(bundle, edition, names)

    writers = [
        threading.Thread(target=export_often, args=arguments)
        for arguments in ((100, NAMES), (200, NAMES[:4]))
    ]
    seen = set()
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        seen.add(read_whole(bundle, lambda: edition_of(bundle)))
    assert len(seen) > 2 and edition_of(bundle) in (159, 259)


@pytest.mark.parametrize("moves", [0, 3])
def test_an_export_that_is_killed_among_its_last_moves_is_completed_by_a_reader(bundle, monkeypatch, moves):
    script = f"""
import os, pathlib
from tests.support.editions import write_bundle
replace, left = pathlib.Path.replace, iter(range({moves}))
pathlib.Path.replace = lambda *paths: os._exit(9) if next(left, None) is None else replace(*paths)
write_bundle(pathlib.Path({str(bundle)!r}), 2)
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[3]).returncode == 9
    monkeypatch.setattr(replacement, "_PATIENCE_SECONDS", 0.01)
    assert read_whole(bundle, lambda: edition_of(bundle)) == 2
