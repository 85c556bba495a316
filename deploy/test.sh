#!/usr/bin/env bash
# Builds everything, and runs the C++ tests and then the Python ones.
#
#   deploy/test.sh [CMAKE OPTION...]
#
# The first run downloads PyTorch and Transformers, as references, and SmolLM2 (270 MB).
set -euo pipefail
source "$(dirname "$0")/common.sh"

"$checkout/deploy/build.sh" -DGORGON_TESTS=ON "$@" all

packages=(git:git /usr/bin/time:time ip:iproute2 pgrep:procps openssl:openssl dpkg-shlibdeps:dpkg-dev file:file)
python3 -c 'import ensurepip' 2>/dev/null || packages+=(python3-venv)
# Only root can start the tests' private Slurm cluster. The packages bring services, which a user's own
# machine should not get unasked.
if ((EUID == 0)) && [[ -n ${CI:-}${GORGON_TEST_SLURM:-} ]]; then
  packages+=(slurmctld:slurmctld slurmd:slurmd sbatch:slurm-client munged:munge)
fi
install_packages "${packages[@]}"

requirements=$checkout/tests/requirements.txt
if ! cmp -s "$requirements" "$venv/requirements.txt"; then
  say "installing the tests' Python packages into $venv"
  [[ -x $venv/bin/pip ]] || python3 -m venv "$venv"
  "$venv/bin/python" -m pip install --quiet --no-compile -r "$requirements"
  cp "$requirements" "$venv/requirements.txt"
fi

# Debian has no grpcurl. Without it, one test skips.
grpcurl=$(dirname "$venv")/grpcurl
if ! have grpcurl && [[ ! -x $grpcurl/bin/grpcurl ]] && have micromamba; then
  micromamba create -y -q -p "$grpcurl" -c conda-forge --no-deps grpcurl=1.9.3 || say "could not install grpcurl"
fi

status=0
ctest --test-dir "$build_dir" --output-on-failure --no-tests=error --parallel "$(nproc)" || status=1
cd "$checkout"
GORGON_BUILD_DIR=$build_dir "$venv/bin/python" -m pytest --durations=10 || status=1
exit $status
