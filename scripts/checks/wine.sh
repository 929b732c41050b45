#!/usr/bin/env bash
# Install kilnlm-runtime for Windows, and load, generate, chat and serve with it under Wine.
#
#   scripts/checks/wine.sh BUNDLE     # of SmolLM2-135M-Instruct, as the quick start leaves in models/smollm2
#
# It needs wine, micromamba, and kilnlm in the active environment, whose results Windows must repeat.
# WINE_FOLDER keeps the Windows installation for the next run.
set -euo pipefail

bundle=$(realpath "${1:?Name a bundle of SmolLM2-135M-Instruct}")
root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
work=$(mktemp -d)
folder=$(realpath -m "${WINE_FOLDER:-$work}")
export WINEPREFIX=$folder/prefix WINEDEBUG=-all WINEDLLOVERRIDES='ucrtbase=n;mscoree,mshtml='
trap 'wineserver --kill || true; rm -rf "$work"' EXIT
cd "$work"

python -m pip wheel --quiet --no-deps "$root/runtime"
install() {
  python -m pip install --quiet --upgrade --no-compile --only-binary=:all: --platform win_amd64 \
    --python-version 3.11 --target "$folder/windows/Lib/site-packages" "$@"
}
wheel=$(echo kilnlm_runtime-*.whl)
if [[ -d $WINEPREFIX ]]; then
  install --no-deps "$wheel"
else
  [[ -d $folder/windows ]] ||
    micromamba create --yes --quiet --prefix "$folder/windows" --platform win-64 --channel conda-forge python=3.11
  iree=$(python -c 'from kilnlm_runtime.devices.module import runtime_version; print(runtime_version())')
  # Wine 8 cannot run a later Python or numpy. pip reads the markers as Linux, so it misses colorama.
  install "${wheel}[serve]" "iree-base-runtime==$iree" "numpy<2.3" colorama
  # Wine 8 also lacks two calls that only keep memory out of crash reports. Their twins do no harm.
  python - "$folder"/windows/Lib/site-packages/iree/_runtime_libs/*.pyd <<'PYTHON'
import pathlib, sys
for path in map(pathlib.Path, sys.argv[1:]):
    data = path.read_bytes()
    for name in (b"WerRegisterExcludedMemoryBlock", b"WerUnregisterExcludedMemoryBlock"):
        data = data.replace(name, name.replace(b"Excluded", b"").ljust(len(name), b"\0"))
    path.write_bytes(data)
PYTHON
  # And the library from which Rust takes random bytes. This one forwards to an older call that does the same.
  printf 'EXPORTS\nProcessPrng=advapi32.SystemFunction036\n' >bcryptprimitives.def
  linker=$(python -c 'from iree.compiler.tools.binaries import find_tool; print(find_tool("iree-lld"))')
  link=("$linker" -flavor link /dll /noentry /machine:x64 /def:bcryptprimitives.def)
  "${link[@]}" /out:empty.lib # the linker wants some input
  "${link[@]}" empty.lib "/out:$folder/windows/bcryptprimitives.dll"
  WINEDLLOVERRIDES='mscoree,mshtml=' wine winecfg -v win10
fi

python "$root/scripts/checks/wine_session.py" "$bundle" >linux.txt
# Python under Wine cannot start with a file as a standard stream, so all three are pipes.
true | env -u PYTHONPATH wine "$folder/windows/python.exe" "$root/scripts/checks/wine_session.py" "$bundle" 2> >(cat >&2) |
  tr -d '\r' | tee windows.txt
grep -q '^win32$' windows.txt
grep -q Paris windows.txt
diff <(tail -n +2 linux.txt) <(tail -n +2 windows.txt)
echo "ok: Windows gives the text that Linux does"
