"""A stand-in for a bundle, whose every file holds the number of its edition."""

import json

from kilnlm_runtime.errors import BundleError
from kilnlm_toolchain.bundles.atomic import atomic_bundle

NAMES = ("model.irpa", "model.step.json", "cpu.vmfb", "cpu.mlir", "tokenizer.json")


def write_bundle(path, edition, names=NAMES):
    with atomic_bundle(path) as folder:
        for name in names:
            (folder / name).write_text(str(edition))
        manifest = {"format_version": 1, "iree_version": str(edition), "files": dict.fromkeys(names)}
        (folder / "manifest.json").write_text(json.dumps(manifest))
    return path


def edition_of(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    if {(folder / name).read_text() for name in manifest["files"]} != {manifest["iree_version"]}:
        raise BundleError("damaged")
    return int(manifest["iree_version"])
