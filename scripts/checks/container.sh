#!/usr/bin/env bash
# Build the image with buildah for both IREE releases, export SmolLM2 in it, and run that under qemu.
#
#   scripts/checks/container.sh SmolLM2-135M-Instruct-Q8_0.gguf [OTHER.gguf]...
#
# Each other model is exported and verified in the image, as a check of its family on both releases.
# It needs root, and Debian's buildah, crun, mmdebstrap and qemu-user. No image is pulled: the base is
# made from Debian's packages, unless BASE_ARCHIVE names a tar of one. WHEELS and PIP_CERT are passed on.
set -euo pipefail

model=$(realpath "${1:?Name the Q8_0 GGUF of SmolLM2-135M-Instruct}")
others=()
for other in "${@:2}"; do others+=("$(realpath "$other")"); done
container=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../container.sh")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
base=$(realpath "${BASE_ARCHIVE:-$work/base.tar}")
cd "$work"

# Storage of its own, which needs nothing from the kernel and is gone afterwards.
printf '[storage]\ndriver = "vfs"\ngraphroot = "%s/images"\nrunroot = "%s/run"\n' "$work" "$work" >storage.conf
export CONTAINERS_STORAGE_CONF=$work/storage.conf BUILDAH_ISOLATION=chroot
export ENGINE=buildah BASE_IMAGE=localhost/base
[[ -f $base ]] || mmdebstrap --variant=minbase --include=ca-certificates bookworm "$base"
scratch=$(buildah from scratch)
buildah add --quiet "$scratch" "$base" /
buildah commit --quiet --rm "$scratch" "$BASE_IMAGE"

check() {
  "${@:2}" || { echo "FAILED: $1" >&2 && exit 1; }
  echo "ok: $1"
}

# "The capital of France is", and " Paris. Paris is".
prompt=504,3575,282,4649,314
answer="7042 30 7042 314"

emulate() {
  qemu-aarch64 -cpu "$1" ./ld-linux-aarch64.so.1 --library-path . ./iree-run-module --device=local-task \
    --parameters=model=model.irpa --module="$2.vmfb" "${@:3}" | tail -n 1
}

mkdir data
cp "$model" data/model.gguf
for IREE_VERSION in 3.14.0 3.11.0; do
  export IREE_VERSION
  cd "$work/data"
  "$container" export model.gguf -o bundle --seq 24 \
    --target android-arm64 --target android-arm64-dotprod --target android-arm64-i8mm
  NO_BUILD=1 "$container" android bundle --output "phone-$IREE_VERSION"

  user=$(buildah inspect --type image --format '{{.OCIv1.Config.User}}' "localhost/kilnlm:iree-$IREE_VERSION")
  check "the image's user is not root" test "$user" = kilnlm
  check "the bundle is the caller's" test -z "$(find bundle ! -uid "$(id -u)")"
  check "the bundle is for IREE $IREE_VERSION" grep -q "\"iree_version\": \"$IREE_VERSION\"" bundle/manifest.json
  check "the archive is under 155 MiB" test "$(stat -c %s bundle/model.irpa)" -lt $((155 << 20))
  for other in "${others[@]}"; do
    cp "$other" other.gguf
    NO_BUILD=1 "$container" export other.gguf -o other
    check "$(basename "$other") verifies" env NO_BUILD=1 "$container" verify other
  done
  cd "phone-$IREE_VERSION"
  for tier in "cortex-a53 android-arm64" "cortex-a76 android-arm64-dotprod" "max,sve=off android-arm64-i8mm"; do
    read -r cpu target <<<"$tier"
    generated=$(emulate "$cpu" "$target" --function=generate --input="5xi32=$prompt" --input=4)
    check "generate on $target: $generated" test "$generated" = "4xi32=$answer"
    padded=$prompt,${answer// /,}$(printf ',0%.0s' {1..15})
    for function in redecode redecode_cached; do
      successors=$(emulate "$cpu" "$target" --function=$function --input="1x24xi32=$padded" | cut -d ' ' -f 5-8)
      check "$function on $target: $successors" test "$successors" = "$answer"
    done
  done
done

# Docker runs it under the caller's id, which the image does not know.
stranger=$(buildah from --pull-never "localhost/kilnlm:iree-$IREE_VERSION")
chmod a+r "$work/data/model.gguf"
check "a user with no name or home can export" buildah run --user 4321:4321 --volume "$work/data:/data:ro" \
  "$stranger" -- kilnlm export model.gguf -o /tmp/bundle --target android-arm64
