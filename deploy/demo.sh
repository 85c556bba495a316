#!/usr/bin/env bash
# Builds Gorgon, serves a small chat model on 3 ranks under mpirun, and streams answers from it over gRPC.
#
#   deploy/demo.sh [QUESTION...]
#
# The first run downloads the model (270 MB). GORGON_DEMO_MODEL and GORGON_DEMO_RANKS choose others.
set -euo pipefail
source "$(dirname "$0")/common.sh"

model=${GORGON_DEMO_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
ranks=${GORGON_DEMO_RANKS:-3}
(($#)) || set -- "What is gravity?" "Write a Python function that checks if a number is prime." \
  "Give me three tips for a job interview."

"$checkout/deploy/build.sh"
install_packages pkill:procps
gorgon=$build_dir/gorgon

scratch=$(mktemp -d)
server=
clean_up() {
  if [[ -n $server ]]; then
    # Once they are ready, the ranks drain on SIGUSR1. Not every mpirun would pass that on.
    { [[ -e $scratch/ready.json ]] && pkill -USR1 -P "$server"; } || kill "$server" 2>/dev/null || true
    wait "$server" || true
  fi
  rm -rf "$scratch"
}
trap clean_up EXIT

# There may be more ranks than cores: then none may be pinned, and one that waits must yield.
launcher=(mpirun -np "$ranks" --oversubscribe --bind-to none --mca mpi_yield_when_idle 1)
((EUID == 0)) && launcher+=(--allow-run-as-root)
say "starting $ranks ranks of $model"
"${launcher[@]}" "$gorgon" serve --model "$model" --max-seq-len 2048 --kv-cache-tokens 8192 \
  --grpc 127.0.0.1:0 --ready-file "$scratch/ready.json" </dev/null &
server=$!

until [[ -e $scratch/ready.json ]]; do
  kill -0 "$server" 2>/dev/null || { say "the server ended before it was ready" && exit 1; }
  sleep 0.1
done
address=$(sed -E 's/.*"grpc": "([^"]+)".*/\1/' "$scratch/ready.json")

for question in "$@"; do
  printf '\n> %s\n' "$question"
  "$gorgon" generate --server "$address" --chat --prompt="$question" --temperature 0.8 --top-p 0.95 --max-tokens 96
done
echo
