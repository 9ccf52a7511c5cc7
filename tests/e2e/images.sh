#!/usr/bin/env bash
# images.sh FOLDER: builds the images of the end-to-end tests from the project's Dockerfile, and leaves one archive
# for each in FOLDER. Nothing is pulled: the base and the registry come from Debian, the store from conda-forge.
# buildah keeps the layers, so that a change of the code rebuilds only the last.
set -euo pipefail

OUT=$1
CERTIFICATES=/etc/ssl/certs/ca-certificates.crt
cd "$(dirname "${BASH_SOURCE[0]}")/../.."

# from_folder IMAGE FOLDER
from_folder() {
  local container
  container=$(buildah from scratch)
  buildah add --quiet "$container" "$2" / >/dev/null
  buildah config --env PATH=/usr/local/bin:/usr/bin:/bin "$container"
  buildah commit --quiet --rm "$container" "$1" >/dev/null
}

have() { buildah inspect --type image "$1" >/dev/null 2>&1; }

build() {
  # The host's certificates and wheels let pip install what it would on the host.
  local wheels=()
  [[ -d ${PIP_FIND_LINKS:-} ]] && wheels=(--volume "$PIP_FIND_LINKS:$PIP_FIND_LINKS:ro" --build-arg "PIP_FIND_LINKS=$PIP_FIND_LINKS")
  buildah bud --layers --pull-never --isolation chroot --network host \
    --volume "$CERTIFICATES:$CERTIFICATES:ro" "${wheels[@]}" --build-arg EXPORT_EXTRA=export \
    --build-arg "PIP_INDEX_URL=${PIP_INDEX_URL:-}" --build-arg BASE_IMAGE=localhost/enginetune-base:e2e \
    --target "$1" --tag "localhost/enginetune-$1:e2e" . >"$OUT/$1.log" 2>&1 || { cat "$OUT/$1.log" >&2; return 1; }
}

archive() {
  local image=localhost/enginetune-$1:e2e id
  id=$(buildah images --quiet "$image")
  if [[ -f $OUT/$1.tar && $(cat "$OUT/$1.id" 2>/dev/null) == "$id" ]]; then return; fi
  rm -f "$OUT/$1".{tar,id}
  buildah push --quiet "$image" "docker-archive:$OUT/$1.tar:$image"
  echo "$id" >"$OUT/$1.id"
}

mkdir -p "$OUT"
# Even a build that finds all its layers takes a minute.
sources=$({ find Dockerfile LICENSE README.md constraints.txt pyproject.toml operator tuner tests/e2e/images.sh -type f \
  ! -path '*/__pycache__/*' ! -path '*.egg-info/*' -print0 | sort -z | xargs -0 sha256sum; } | sha256sum)
[[ $(cat "$OUT/sources" 2>/dev/null) != "$sources" ]] || exit 0
rm -f "$OUT/sources"
scratch=$(mktemp -d)
trap 'rm -rf --one-file-system "$scratch"' EXIT

if ! have localhost/enginetune-base:e2e; then
  debootstrap --variant=minbase --include=python3,python3-venv,ca-certificates bookworm "$scratch/base" >"$OUT/base.log" ||
    { tail "$OUT/base.log" >&2; exit 1; }
  rm -rf "$scratch"/base/{dev/*,var/cache/apt,var/lib/apt/lists,usr/share/{doc,locale,man}}
  from_folder localhost/enginetune-base:e2e "$scratch/base"
fi
if ! have localhost/enginetune-store:e2e; then
  install -D "$K8S_TOOLS/bin/weed" "$scratch/store/usr/bin/weed"
  # It needs no library, but it does need the loader.
  cp --parents --dereference /lib*/ld-linux*.so.* "$scratch/store"
  from_folder localhost/enginetune-store:e2e "$scratch/store"
fi
if ! have localhost/enginetune-registry:e2e; then
  registry=$(PATH=$PATH:$K8S_TOOLS/bin command -v docker-registry)
  install -D "$registry" "$scratch/registry/usr/bin/docker-registry"
  ldd "$registry" | grep -o '/[^ ]*' | xargs cp --parents --dereference --target-directory "$scratch/registry"
  from_folder localhost/enginetune-registry:e2e "$scratch/registry"
fi

build operator
(archive store && archive registry && archive operator) &
archiving=$!
build tuner-cpu
archive tuner-cpu
build tuner-export
archive tuner-export
wait "$archiving"
echo "$sources" >"$OUT/sources"
echo "images built in ${SECONDS}s"
