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
  python -m pip install --quiet --editable ".${1:+[$1]}" >&2
}
