#!/usr/bin/env bash
# Install kilnlm with its test tools, and run the tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
install_kilnlm test

# Whole files go to a worker, so that each model is exported once.
exec python -m pytest --numprocesses 2 --dist loadfile "$@"
