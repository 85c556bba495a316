#!/usr/bin/env bash
# Builds the CPU backend with a sanitizer, in build/SANITIZER, and soaks it. Run deploy/test.sh once before.
# Usage: tests/coordinator/api/soak/sanitized_soak.sh address|thread [SOAK FLAG...]
set -euo pipefail
source "$(dirname "$0")/../../../../deploy/common.sh"

case ${1:-} in
  address)
    flags=-fsanitize=address
    # Only the slow unwinder finds the callers in libraries without frame pointers.
    export ASAN_OPTIONS=fast_unwind_on_malloc=0
    export LSAN_OPTIONS=print_suppressions=0:suppressions=$checkout/tests/coordinator/api/soak/lsan.supp
    ;;
  thread)
    # With that macro, Protobuf's maps differ from the system library's. Asio has fences, which GCC warns of.
    flags="-fsanitize=thread -U__SANITIZE_THREAD__ -Wno-tsan"
    export TSAN_OPTIONS=history_size=7:suppressions=$checkout/tests/coordinator/api/soak/tsan.supp
    ;;
  *)
    say "usage: $0 address|thread [SOAK FLAG...]"
    exit 2
    ;;
esac

export GORGON_BUILD_DIR=$build_dir/$1
"$checkout/deploy/build.sh" -DGORGON_CUDA=OFF -DGORGON_TESTS=OFF -DCMAKE_BUILD_TYPE=None \
  -DCMAKE_CXX_FLAGS="-O1 -g1 $flags"
PYTHONPATH=$checkout/tests exec "$venv/bin/python" -m coordinator.api.soak.load --requests 1000 --clients 50 \
  --allow-memory-growth "${@:2}"
