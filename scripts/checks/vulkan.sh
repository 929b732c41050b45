#!/usr/bin/env bash
# Run the Vulkan tests on Mesa's software device, under Khronos's validation layer. Arguments go to pytest.
# It needs micromamba, and an active environment with the extra `test`.
set -euo pipefail
cd "$(dirname "$0")/../.."

tools=${KILNLM_VULKAN_TOOLS:-$PWD/.tools-vulkan}
[ -d "$tools" ] || micromamba create --yes --quiet --prefix "$tools" --channel conda-forge \
  'mesa-lavapipe>=26' vulkan-validation-layers libvulkan-loader

# The layer needs a newer libstdc++ than the system may have, so these tests get a process of their own.
export LD_LIBRARY_PATH=$tools/lib
export VK_DRIVER_FILES=$tools/share/vulkan/icd.d/lvp_icd.$(uname -m).json KILNLM_VULKAN_DEVICE=llvmpipe
export VK_LAYER_PATH=$tools/share/vulkan/explicit_layer.d VK_INSTANCE_LAYERS=VK_LAYER_KHRONOS_validation
export GALLIVM_PERF=nopt LP_NUM_THREADS=1 # optimising a shader takes longer than running it
exec python -m pytest --large "${@:-tests/toolchain/backends/vulkan}"
