"""Compile CUDA C++ to PTX with NVRTC, which needs neither a toolkit nor a GPU.

NVIDIA's cuda-bindings would load only the NVRTC of its own release. PyPI's torch requires release 13 of it on
Linux, and that has no sm_70. So release 12 is called through ctypes.
"""

import ctypes
import functools
import re
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

from kilnlm_runtime.errors import ExportError
from kilnlm_toolchain.backends.cuda.gpu import Gpu

_DISTRIBUTION = "nvidia-cuda-nvrtc-cu12"  # release 13 has no sm_70
_KERNELS = Path(__file__).with_name("kernels")
_SHOWN_CHARACTERS = 3000


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        files = metadata.files(_DISTRIBUTION) or []
        # NVRTC looks for its built-ins by name, and finds them only if they are loaded already.
        paths = [
            next(file.locate() for file in files if file.name.startswith(name))
            for name in ("libnvrtc-builtins.so", "libnvrtc.so")
        ]
        return [ctypes.CDLL(str(path)) for path in paths][-1]
    except (metadata.PackageNotFoundError, StopIteration, OSError):
        raise ExportError(
            f"Exporting for CUDA needs NVRTC, and {_DISTRIBUTION} is missing or damaged. "
            'Install the extra: pip install ".[cuda]"'
        ) from None


def compile_to_ptx(source: str, headers: Mapping[str, str], gpu: Gpu) -> str:
    """`source` may include `headers`, and the files of kernels/."""
    nvrtc, program = _library(), ctypes.c_void_p()
    files = {path.name: path.read_text() for path in sorted(_KERNELS.glob("*.cuh"))} | dict(headers)
    options = [
        f"--gpu-architecture=compute_{gpu.architecture}",
        "--std=c++17",
        "--fmad=false",  # only where the source says so, or two kernels could round one formula differently
        "--device-as-default-execution-space",
    ]
    texts, names = _strings(list(files.values())), _strings(list(files))
    failed = nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), source.encode(), b"model.cu", len(files), texts, names
    )
    try:
        if failed or nvrtc.nvrtcCompileProgram(program, len(options), _strings(options)):
            raise ExportError(
                f"NVRTC cannot compile the kernels for sm_{gpu.level}:\n"
                f"{_text(program, 'ProgramLog')[:_SHOWN_CHARACTERS]}\n"
                f"Upgrade {_DISTRIBUTION}. If that fails too, report it with the output of `kilnlm inspect`."
            )
        ptx = _text(program, "PTX")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    ptx = re.sub(r"\n\t// (begin|end) inline asm", "", ptx)
    ptx = re.sub(r'\.pragma "used_bytes_mask \d+";', "", ptx)  # a hint, which the older version lacks
    return re.sub(r"^\.version .*", f".version {gpu.ptx_version}", ptx, count=1, flags=re.MULTILINE)


def _strings(values: list[str]) -> ctypes.Array:
    return (ctypes.c_char_p * len(values))(*(value.encode() for value in values))


def _text(program: ctypes.c_void_p, name: str) -> str:
    size = ctypes.c_size_t()
    getattr(_library(), f"nvrtcGet{name}Size")(program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    getattr(_library(), f"nvrtcGet{name}")(program, text)
    return text.value.decode(errors="replace")
