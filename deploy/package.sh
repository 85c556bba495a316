#!/usr/bin/env bash
# Packs the build that deploy/build.sh made: a tarball that runs from any folder, and a .deb.
#
#   deploy/package.sh [FOLDER]      default: build/packages
set -euo pipefail
source "$(dirname "$0")/common.sh"

[[ -x $build_dir/gorgon ]] || { say "there is nothing to pack; run deploy/build.sh first"; exit 2; }
folder=$(realpath -m "${1:-$build_dir/packages}")
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
mkdir -p "$folder"

name=$("$build_dir/gorgon" --version | tr ' ' -)-linux-$(uname -m)
cmake --install "$build_dir" --prefix "$stage/$name" --strip >/dev/null
cmake --install "$build_dir" --prefix "$stage/$name" --component libraries >/dev/null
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
