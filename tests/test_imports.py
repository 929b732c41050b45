"""Imports go one way through the whole project, wherever in a file they stand."""

import ast
import graphlib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ("kilnlm", "exporter/kilnlm_exporter", "toolchain/kilnlm_toolchain", "runtime/kilnlm_runtime")
EXPORTER = ("verify", "bundling", "convert", "vision", "models", "tokenizer", "gguf", "cache")
# A module may import from its own layer, and from those after it.
LAYERS = (
    "kilnlm",
    *(f"kilnlm_exporter.{part}" for part in EXPORTER),
    "kilnlm_exporter",
    "kilnlm_toolchain",
    "kilnlm_runtime",
)
FILES = {
    ".".join(path.relative_to((ROOT / package).parent).with_suffix("").parts).removesuffix(".__init__"): path
    for package in PACKAGES
    for path in (ROOT / package).rglob("*.py")
}


def imports(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else node.module for name in names)


TREES = {module: ast.parse(path.read_bytes()) for module, path in FILES.items()}
IMPORTS = [(module, target) for module, tree in TREES.items() for target in imports(ast.walk(tree))]


def within(module, *packages):
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def layer(module):
    return next(index for index, name in enumerate(LAYERS) if within(module, name))


def test_imports_go_only_down():
    own = [(module, target) for module, target in IMPORTS if target in FILES]
    assert len(own) > len(FILES)
    assert [(module, target) for module, target in own if layer(target) < layer(module)] == []


def test_no_modules_import_each_other_as_they_load():
    graphlib.TopologicalSorter({module: set(imports(tree.body)) for module, tree in TREES.items()}).prepare()


def test_the_product_needs_neither_tests_nor_scripts_nor_transformers():
    assert [pair for pair in IMPORTS if within(pair[1], "tests", "scripts", "transformers")] == []


def test_the_runtime_needs_neither_torch_nor_the_compiler():
    heavy = ("torch", "iree.compiler", "iree.turbine")
    assert [pair for pair in IMPORTS if within(pair[0], "kilnlm_runtime") and within(pair[1], *heavy)] == []


def test_only_the_list_of_families_names_one():
    families = "kilnlm_exporter.models.families"
    outside = [(module, target) for module, target in IMPORTS if not within(module, families)]
    assert [pair for pair in outside if pair[1].startswith(f"{families}.")] == []


def test_tests_share_code_through_their_support_folder_alone():
    for path in (ROOT / "tests").rglob("*.py"):
        used = imports(ast.walk(ast.parse(path.read_bytes())))
        shared = [name for name in used if within(name, "tests", "scripts")]
        assert all(within(name, "tests.support") and ".test_" not in name for name in shared), path


def test_only_its_own_folders_and_the_list_of_devices_name_cuda():
    """And a line of help."""
    allowed = (
        "kilnlm_runtime.devices.cuda",
        "kilnlm_toolchain.backends.cuda",
        "kilnlm.cli.export",
    )  # in help
    naming = {module for module, path in FILES.items() if "cuda" in path.read_text().lower()}
    assert {module for module in naming if not within(module, *allowed)} == {"kilnlm_runtime.devices"}
