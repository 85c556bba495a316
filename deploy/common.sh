# Shared by the scripts in this folder; source it.
# shellcheck shell=bash disable=SC2034

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
build_dir=$(realpath -m "${GORGON_BUILD_DIR:-$checkout/build}")
venv=${XDG_CACHE_HOME:-$HOME/.cache}/gorgon/venv

say() { echo "gorgon: $*" >&2; }
have() { command -v "$1" >/dev/null; }
is_installed() { [[ $(dpkg-query -W -f '${db:Status-Status}' "$1" 2>/dev/null) == installed ]]; }

# Installs those of the Debian packages that are missing. COMMAND:PACKAGE is not missing if that command
# is on PATH, so a cluster's own compiler or MPI is kept. A|B takes the first that apt knows.
# Where it cannot install, it says what is needed and goes on: the libraries may be there by other means.
install_packages() {
  local wanted name missing=() chosen=() as_root=()
  for wanted in "$@"; do
    [[ $wanted == *:* ]] && have "${wanted%%:*}" && continue
    wanted=${wanted#*:}
    for name in ${wanted//|/ }; do is_installed "$name" && continue 2; done
    missing+=("$wanted")
  done
  ((${#missing[@]})) || return 0

  if ! have apt-get; then
    say "there is no apt here. If the next step fails, install the equivalents of: ${missing[*]}"
    return 0
  fi
  if ((EUID != 0)); then
    as_root=(sudo)
    if ! have sudo || ! { sudo -n true 2>/dev/null || sudo -v; }; then
      say "cannot install without root. If the next step fails, ask for: ${missing[*]}"
      return 0
    fi
  fi
  say "installing ${missing[*]}"
  "${as_root[@]}" apt-get update -qq || say "apt-get update failed; trying with the lists at hand"
  for wanted in "${missing[@]}"; do
    for name in ${wanted//|/ }; do [[ -n $(apt-cache madison "$name") ]] && break; done
    chosen+=("$name")
  done
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${chosen[@]}" >&2
}
