#!/usr/bin/env bash
# run.sh CMD...: builds the images, loads them into a cluster, and runs CMD with E2E_KUBECONFIG naming that cluster.
# CMD is a program in the project's environment. Without one, this only builds the images.
#
# By default the cluster is a throw-away one from cluster.sh. To use another single-node cluster that you can spare:
#
#   make e2e E2E_KUBECONFIG=/path/to/kubeconfig E2E_LOAD='kind load image-archive'
#
# E2E_LOAD is called with each image archive. The default kubeconfig is never used.
# E2E_CACHE holds the tools, the archives and the logs of the last cluster.
set -euo pipefail

HERE=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
export E2E_CACHE=${E2E_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/enginetune-e2e}
export K8S_TOOLS=${K8S_TOOLS:-$E2E_CACHE/tools}
export K8S_STATE=$E2E_CACHE/cluster K8S_KEEP_LOGS=$E2E_CACHE/logs
IMAGES=$E2E_CACHE/images

"$HERE/requirements.sh" check
(($#)) || exec "$HERE/images.sh" "$IMAGES"
# The test cluster has no route out, so the model is fetched here and goes in through the store.
"$(dirname "$1")/python" "$HERE/minilm.py" "$E2E_CACHE/minilm.onnx" &
fetching=$!
"$HERE/images.sh" "$IMAGES"
wait "$fetching"

if [[ -n ${E2E_KUBECONFIG:-} ]]; then
  # shellcheck disable=SC2086  # E2E_LOAD is a command with arguments
  for archive in "$IMAGES"/*.tar; do ${E2E_LOAD:?name a command that loads an image archive} "$archive"; done
  PATH=$K8S_TOOLS/bin:$PATH "$@"
  exit
fi

"$HERE/cluster.sh" down
trap '"$HERE/cluster.sh" down' EXIT
"$HERE/cluster.sh" up
for archive in "$IMAGES"/*.tar; do "$HERE/cluster.sh" exec ctr images import "$archive" >/dev/null; done
echo "ready to test after ${SECONDS}s"
E2E_KUBECONFIG=$K8S_STATE/pki/admin.kubeconfig "$HERE/cluster.sh" exec "$@"
