# Source it to run what follows under a private MPS daemon, unless there are eight cards.
# shellcheck shell=bash
cards=$(nvidia-smi --list-gpus | wc -l)
if ((cards < 8)); then
  mps=$(mktemp -d)
  export CUDA_MPS_PIPE_DIRECTORY=$mps/pipe CUDA_MPS_LOG_DIRECTORY=$mps/log GORGON_TEST_MPS_CARDS=$cards
  mkdir "$mps/pipe" "$mps/log"
  trap 'echo quit | timeout 30 nvidia-cuda-mps-control; rm -rf "$mps"' EXIT
  nvidia-cuda-mps-control -d
fi
