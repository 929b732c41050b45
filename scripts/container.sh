#!/usr/bin/env bash
# Build kilnlm's image, and run one kilnlm command in it on the current folder. What it writes is yours.
#
#   scripts/container.sh export model.gguf -o bundle --target android-arm64
#
#   ENGINE        docker, podman or buildah; by default the first that works
#   IREE_VERSION  3.14.0 by default; 3.11.0 for SKaiNET's Android library
#   BASE_IMAGE    a Debian or Ubuntu image to build on
#   WHEELS        a folder of wheels to prefer, such as torch's CPU build
#   PIP_CERT      the certificates that pip should trust, behind a proxy
#   NO_BUILD      if set, use the image that was built last
set -euo pipefail

fail() {
  echo "error: $*" >&2
  exit 2
}

(($#)) || fail "There is no command. Try: $0 export model.gguf -o bundle --target android-arm64"
# The container sees only this folder, and whatever it wrote elsewhere would vanish with it.
for argument in "$@"; do
  case /${argument#--*=}/ in
    //?* | */../*) fail "$argument is outside the current folder. Give paths that lead down from it." ;;
  esac
done

if [[ -z ${ENGINE:-} ]]; then
  for candidate in docker podman buildah; do
    if "$candidate" info >/dev/null 2>&1; then
      ENGINE=$candidate
      break
    fi
  done
fi
[[ ${ENGINE:-} =~ ^(docker|podman|buildah)$ ]] && command -v "$ENGINE" >/dev/null ||
  fail "No container engine works here. Install docker, podman or buildah, or name one in ENGINE."

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
version=${IREE_VERSION:-3.14.0}
image=localhost/kilnlm:iree-$version
build=(--file "$root/toolchain/Dockerfile" --tag "$image" --build-arg "IREE_VERSION=$version")
[[ -z ${BASE_IMAGE:-} ]] || build+=(--build-arg "BASE_IMAGE=$BASE_IMAGE")
[[ -z ${WHEELS:-} ]] || build+=(--build-context "wheels=$WHEELS")
[[ -z ${PIP_CERT:-} ]] || build+=(--secret "id=ca,src=$PIP_CERT")
[[ -n ${NO_BUILD:-} ]] || "$ENGINE" build "${build[@]}" "$root" >&2

# Without a privileged daemon, the container's root is the caller.
user=$(id -u):$(id -g)
if [[ $ENGINE != docker ]] || [[ $(docker info --format '{{.SecurityOptions}}') == *rootless* ]]; then
  user=0:0
fi
run=(--user "$user")
# `kilnlm android` runs pip too, to download IREE's runner.
[[ -z ${PIP_CERT:-} ]] || run+=(--volume "$(realpath "$PIP_CERT"):/tmp/ca.crt:ro" --env PIP_CERT=/tmp/ca.crt)
if [[ $ENGINE == buildah ]]; then
  container=$(buildah from --pull-never "$image")
  trap 'buildah rm "$container" >/dev/null' EXIT
  buildah run "${run[@]}" --volume "$PWD:/data" "$container" -- kilnlm "$@"
else
  "$ENGINE" run --rm "${run[@]}" --security-opt label=disable --volume "$PWD:/data" "$image" "$@"
fi
