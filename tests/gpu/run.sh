#!/usr/bin/env bash
# All that needs a GPU, on any Hopper machine: the tests, and eight ranks' times beside one's.
# Ranks get a card each where there are enough, and else share under MPS. Run deploy/test.sh once before.
#
#   tests/gpu/run.sh [PYTEST OPTION...]      PYTHON names another interpreter
set -euo pipefail
source "$(dirname "$0")/../../deploy/common.sh"
cd "$checkout"
python=${PYTHON:-$venv/bin/python}
export GORGON_TEST_DEVICE=cuda GORGON_BUILD_DIR=$build_dir PYTHONPATH=tests
export USE_HUB_KERNELS=0  # Transformers is the reference, so it runs plain PyTorch.

status=0
timeout 900 "$build_dir/cuda_test" --gtest_brief=1 || status=1
timeout 900 "$build_dir/exactness_test" --gtest_brief=1 || status=1
# Without MPS, which turns new clients away for a while after one is killed.
"$python" -m pytest -q tests/comm/test_rank_failures.py || status=1
source tests/gpu/mps.sh
"$python" tests/benchmarks/ranks_against_one.py || status=1
"$python" -m pytest -q tests/gpu tests/comm/test_exchange.py tests/worker/model/test_logits.py \
  tests/worker/model/test_family_heads.py tests/worker/drafters tests/worker/four_bit "$@" || status=1
exit $status
