# Sourced by the other scripts. `install_kilnlm [EXTRAS]` installs the checkout into .venv, and activates it.
# An environment that is already active is used instead.

install_kilnlm() {
  cd "$(dirname "${BASH_SOURCE[0]}")/.." || return
  if [ -z "${VIRTUAL_ENV:-}" ]; then
    local python=${PYTHON:-python3}
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
      echo "kilnlm needs Python 3.11 or later. Name one, as in PYTHON=python3.12 $0" >&2
      return 1
    fi
    [ -f .venv/bin/activate ] || "$python" -m venv .venv
    source .venv/bin/activate
  fi
  echo "Installing kilnlm into $VIRTUAL_ENV" >&2
  python -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("torch"))' || install_torch >&2
  python -m pip install --editable ".${1:+[$1]}" >&2
}

# An export never uses the CUDA libraries of torch's usual Linux build. Given the exact release, pip prefers
# its "+cpu" build wherever it can see one.
install_torch() {
  local torch
  torch=$(grep '^torch==' toolchain/requirements.txt)
  if [ -z "${TORCH_INDEX:-}" ] && [ "$(uname)" = Linux ] &&
    ! python -m pip install --quiet --dry-run --no-deps "$torch+cpu" >/dev/null 2>&1; then
    echo "pip sees no CPU build of torch, so this downloads several GB. To spare that, press Ctrl-C, and set"
    echo "TORCH_INDEX to the index of CPU wheels that PyTorch's installation page gives."
  fi
  python -m pip install ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} "$torch"
}
