#!/usr/bin/env bash
# Packs the build that deploy/build.sh made: a tarball that runs from any folder, and a .deb.
#
#   deploy/package.sh [FOLDER]      default: build/packages
set -euo pipefail
source "$(dirname "$0")/common.sh"

# Of the packages behind the bundled libraries, and of those whose headers are compiled in.
copy_licenses() {
  local target=$1/share/doc/gorgon/licenses package libraries=("$1"/lib/gorgon/*)
  mkdir -p "$target"
  for package in $(dpkg-query -S "${libraries[@]/#*\//*/}" '*/boost/beast.hpp' '*/CLI/App.hpp' \
    '*/nlohmann/json.hpp' '*/Random123/philox.h' 2>/dev/null | cut -d: -f1 | sort -u); do
    [[ ! -f /usr/share/doc/$package/copyright ]] || cp "/usr/share/doc/$package/copyright" "$target/$package"
  done
}

[[ -x $build_dir/gorgon ]] || { say "there is nothing to pack; run deploy/build.sh first"; exit 2; }
folder=$(realpath -m "${1:-$build_dir/packages}")
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
mkdir -p "$folder"

name=$("$build_dir/gorgon" --version | tr ' ' -)-linux-$(uname -m)
cmake --install "$build_dir" --prefix "$stage/$name" --strip >/dev/null
cmake --install "$build_dir" --prefix "$stage/$name" --component libraries >/dev/null
have dpkg && copy_licenses "$stage/$name"
tar -C "$stage" --owner=0 --group=0 -czf "$folder/$name.tar.gz" "$name"
echo "$folder/$name.tar.gz"

if ! have dpkg; then
  say "there is no dpkg here, so no .deb was made"
  exit 0
fi
install_packages dpkg-shlibdeps:dpkg-dev file:file
cpack --config "$build_dir/CPackConfig.cmake" -B "$stage/deb" >&2
for deb in "$stage"/deb/*.deb; do
  cp "$deb" "$folder"
  echo "$folder/$(basename "$deb")"
done
