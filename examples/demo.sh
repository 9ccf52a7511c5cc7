#!/usr/bin/env bash
# Tunes an embedding model from the Hub on a text file, serves it, and asks the endpoint for an embedding.
set -euo pipefail

enginetune tune "$(dirname "$0")/embedding.yaml" "$@"

# Port 0 takes a free one, which the server's first line names.
exec 3< <(exec enginetune serve all-MiniLM-L6-v2 --http-port 0 --grpc-port 0)
trap "kill $!" EXIT
read -r line <&3
[[ $line =~ HTTP\ on\ ([^,]+) ]]

request='{"model": "all-MiniLM-L6-v2", "input": "How do I reset my password?"}'
echo
echo "curl localhost:8000/v1/embeddings -d '$request'"
answer=$(curl --silent --show-error --fail --noproxy '*' "${BASH_REMATCH[1]}/v1/embeddings" -d "$request")
echo "${answer:0:160} ..."
echo
echo "To keep it serving: enginetune serve all-MiniLM-L6-v2"
