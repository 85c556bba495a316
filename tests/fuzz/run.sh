#!/usr/bin/env bash
# Builds a libFuzzer target under ASan and UBSan, and runs it. The corpus and any finding stay in build/fuzz.
# Usage: tests/fuzz/run.sh NAME [SECONDS] [SEED_FOLDER or libFuzzer flag]...
set -euo pipefail

name=${1:?usage: tests/fuzz/run.sh NAME [SECONDS] [SEED_FOLDER or libFuzzer flag]...}
seconds=${2:-600}
root=$(realpath "$(dirname "$0")/../..")
build=$root/build/fuzz

CC=clang CXX=clang++ cmake -S "$root" -B "$build" -G Ninja -DGORGON_CUDA=OFF -DGORGON_FUZZ=ON \
  -DCMAKE_BUILD_TYPE=None \
  -DCMAKE_CXX_FLAGS="-O1 -g1 -D_GLIBCXX_ASSERTIONS -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all" \
  >/dev/null
cmake --build "$build" --target "${name}_fuzzer"
mkdir -p "$build/corpus/$name"
exec "$build/${name}_fuzzer" -max_total_time="$seconds" -timeout=60 -print_final_stats=1 \
  -artifact_prefix="$build/$name-" "$build/corpus/$name" "${@:3}"
