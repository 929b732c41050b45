"""Compile GLSL to SPIR-V, through the C interface of the Slang library that slangpy ships."""

import ctypes
import os
import tempfile
import threading
from functools import cache
from importlib import metadata
from pathlib import Path

from kilnlm_runtime.errors import ExportError

PACKAGE = "slangpy"
# Slang hands GLSL to its own copy of glslang. From SPIR-V 1.6 on, a driver may vary the size of subgroups.
_OPTIONS = "-pass-through glslang -target spirv -profile glsl_460+spirv_1_5 -stage compute -entry main -O0"
_LOCK = threading.Lock()  # a session serves one thread at a time


@cache
def _session() -> tuple[ctypes.CDLL, ctypes.c_void_p]:
    try:
        files = metadata.files(PACKAGE) or []
    except metadata.PackageNotFoundError:
        raise ExportError(
            'The vulkan target needs the Slang compiler. In kilnlm\'s folder, run: pip install ".[vulkan]"'
        ) from None
    path = next(Path(file.locate()) for file in files if "slang-compiler." in file.name)
    library = ctypes.CDLL(str(path))
    for name in ("spCreateSession", "spCreateCompileRequest", "spGetEntryPointCode"):
        getattr(library, name).restype = ctypes.c_void_p
    library.spGetDiagnosticOutput.restype = ctypes.c_char_p
    return library, ctypes.c_void_p(library.spCreateSession(None))


def compile_to_spirv(name: str, source: str) -> bytes:
    with _LOCK, tempfile.TemporaryDirectory() as folder:
        library, session = _session()
        (path := Path(folder, name)).write_text(source, "utf-8")
        words = [os.fsencode(path), *_OPTIONS.encode().split(), b"-emit-spirv-via-glsl"]
        request, size = ctypes.c_void_p(library.spCreateCompileRequest(session)), ctypes.c_size_t()
        try:
            options = (ctypes.c_char_p * len(words))(*words)
            if library.spProcessCommandLineArguments(request, options, len(words)) or library.spCompile(
                request
            ):
                problem = library.spGetDiagnosticOutput(request).decode(errors="replace")[:2000]
                raise ExportError(
                    f"The shader {name} did not compile:\n{problem}\n"
                    "Report this, with what `kilnlm inspect` says."
                )
            return ctypes.string_at(library.spGetEntryPointCode(request, 0, ctypes.byref(size)), size.value)
        finally:
            library.spDestroyCompileRequest(request)
