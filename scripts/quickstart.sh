#!/usr/bin/env bash
# Install kilnlm, fetch SmolLM2-135M-Instruct, export it, and print some text.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
install_kilnlm serve,images

gguf=models/SmolLM2-135M-Instruct-Q8_0.gguf
mkdir -p models
[ -f "$gguf" ] || kilnlm convert HuggingFaceTB/SmolLM2-135M-Instruct -o "$gguf" --type q8_0
kilnlm export "$gguf" -o models/smollm2
kilnlm pull smollm2=models/smollm2
kilnlm generate models/smollm2 "${1:-The capital of France is}" --max-tokens 48
echo "Next: source $VIRTUAL_ENV/bin/activate, then kilnlm chat smollm2, or kilnlm serve" >&2
