#!/usr/bin/env bash
# Installs what is missing, and builds build/gorgon: with CUDA if nvcc is there, else for the CPU alone.
#
#   deploy/build.sh [CMAKE OPTION...] [TARGET...]      such as -DGORGON_CUDA=OFF, or all
#
# GORGON_BUILD_DIR moves the build, and CMAKE_BUILD_PARALLEL_LEVEL limits its jobs.
set -euo pipefail
source "$(dirname "$0")/common.sh"

options=()
targets=()
for argument in "$@"; do
  if [[ $argument == -* ]]; then options+=("$argument"); else targets+=("$argument"); fi
done

packages=(
  g++:g++ cmake:cmake ninja:ninja-build pkg-config:pkg-config ccache:ccache mold:mold
  pip3:python3-pip ca-certificates
  mpicc:libopenmpi-dev mpirun:openmpi-bin
  libgrpc++-dev protobuf-compiler protobuf-compiler-grpc libprotobuf-dev
  'libboost1.81-dev|libboost-dev' libcurl4-openssl-dev libssl-dev prometheus-cpp-dev zlib1g-dev
  libpcre2-dev libutf8proc-dev libzip-dev nlohmann-json3-dev libcli11-dev libspdlog-dev libfmt-dev
  libhwy-dev librandom123-dev
  libgtest-dev libgmock-dev librapidcheck-dev
)
# NCCL comes from NVIDIA's repository, which only some machines with a CUDA Toolkit use.
if nvcc=$(PATH=$PATH:/usr/local/cuda/bin command -v nvcc) &&
  [[ ! -f $(dirname "$(realpath "$nvcc")")/../include/nccl.h && ! -f /usr/include/nccl.h ]] &&
  [[ -n $(apt-cache madison libnccl-dev 2>/dev/null) ]]; then
  packages+=(libnccl-dev)
fi
install_packages "${packages[@]}"

[[ ! -f $build_dir/CMakeCache.txt ]] && have ninja && options+=(-G Ninja)
cmake -S "$checkout" -B "$build_dir" --log-level=NOTICE "${options[@]}" >&2
cmake --build "$build_dir" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" --target "${targets[@]:-gorgon}" >&2
