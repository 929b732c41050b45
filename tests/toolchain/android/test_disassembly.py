"""What the ARM modules' inner loops are made of. Emulation says nothing about speed, but this does."""

import re
import subprocess

import pytest

from kilnlm_toolchain.backends.cpu.formats import FORMATS, QuantFormat
from tests.support.model_cases import KERNEL_TYPES
from tests.support.needs import require_program

QUANTIZED = sum(isinstance(FORMATS[type], QuantFormat) for type in KERNEL_TYPES)


def inner_loops(vmfb, folder):
    """The instructions of each loop that holds no other, and those of the next loop around it."""
    module, elf = vmfb.read_bytes(), folder / "kernels.so"
    elf.write_bytes(module[module.index(b"\x7fELF") :])
    command = [require_program("aarch64-linux-gnu-objdump"), "-d", "--no-show-raw-insn", elf]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    code = {int(at, 16): text for at, text in re.findall(r"^ *([0-9a-f]+):\t(.*)", listing, re.MULTILINE)}
    jumps = {at: re.match(r"(?:b|b\.\w+|[ct]bn?z)\t.*?([0-9a-f]+) <", text) for at, text in code.items()}
    loops = [(start, at) for at, jump in jumps.items() if jump and (start := int(jump[1], 16)) < at]
    for start, end in loops:
        if sum(start <= a and b <= end for a, b in loops) == 1:
            around = sorted((b - a, a, b) for a, b in loops if a <= start and end <= b)[:2]
            yield [[code[at] for at in range(a, b, 4)] for _, a, b in (around[0], around[-1])]


def count(loop, *names):
    return sum(text.split()[0] in names for text in loop)


def spills(loop):
    return [text for text in loop if re.search(r"\t[qd]\d+,.*\[(sp|x29)\b", text)]


@pytest.mark.parametrize(
    ("target", "one_row", "several_rows"),
    [
        ("android-arm64", "smlal", "smlal"),
        ("android-arm64-dotprod", "sdot", "sdot"),
        ("android-arm64-i8mm", "sdot", "smmla"),
    ],
)
def test_each_format_multiplies_with_its_tiers_instruction_and_keeps_to_registers(
    every_format, tmp_path, target, one_row, several_rows
):
    loops = list(inner_loops(every_format.path / every_format.module(target).vmfb, tmp_path))
    wanted = [one_row, several_rows]
    for name in set(wanted):  # a GEMV and a GEMM for each format
        assert sum(count(inner, name) > 0 for inner, _ in loops) >= QUANTIZED * wanted.count(name)
    integer = [(inner, outer) for inner, outer in loops if count(inner, *wanted)]
    # Only sums of products, unlike the polynomials of a gate, a rotation or a softmax.
    floating = [loop for loop, _ in loops if count(loop, "fmla") >= 16 and not count(loop, "fmul", "fcmgt")]
    assert len(floating) >= 2 * (len(KERNEL_TYPES) - QUANTIZED)
    assert not any(spills(loop) for loop in floating)
    # One of the integer loops has up to five stack accesses among its 91 instructions. The rest have none.
    crowded = [spills(inner) for inner, _ in integer if spills(inner)]
    assert len(crowded) <= 1 and all(len(each) <= 5 for each in crowded)
    integer = [(inner, outer) for inner, outer in integer if not spills(inner)]
    # The outer loop unpacks the weights. A K-quant has more masks and shifts than there are spare registers.
    assert max(len(spills(outer)) / len(outer) for _, outer in integer) < 0.05
