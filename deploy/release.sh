#!/usr/bin/env bash
# Builds the release archive for this machine's kind, and prints its path.
#
#   deploy/release.sh [DIRECTORY]      where to put it; target/dist by default
#
# RANGELOG_BINARY names a `rangelog` to use in place of a release build.
set -euo pipefail

case ${1:-} in -*) sed -n '2,6s/^# \{0,1\}//p' "$0" && exit 2 ;; esac
source_dir=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
destination=${1:-$source_dir/target/dist}
binary=${RANGELOG_BINARY:-}
if [ -z "$binary" ]; then
    (cd "$source_dir" && cargo build --profile dist --locked)
    target=$(cd "$source_dir" && cargo metadata --no-deps --format-version 1 | sed 's/.*"target_directory":"\([^"]*\)".*/\1/')
    binary=$target/dist/rangelog
fi
version=$("$binary" --version) || { echo "error: $binary does not run; name a build of rangelog for this machine" >&2 && exit 1; }
name=${version/ /-}-$(uname -m)-$(uname -s | tr '[:upper:]' '[:lower:]')

stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
root=$stage/$name
umask 022
mkdir -p "$root"/{bin,completions,deploy,protocol/proto} "$destination"
install -m 755 "$binary" "$root/bin/rangelog"
"$binary" completions bash >"$root/completions/rangelog"
"$binary" completions zsh >"$root/completions/_rangelog"
"$binary" completions fish >"$root/completions/rangelog.fish"
# Laid out as in the source, so that the manual's links and the examples' commands hold.
cp -R "$source_dir"/{README.md,CHANGELOG.md,CONTRIBUTING.md,LICENSE,docs,examples} "$root"
cp "$source_dir"/deploy/*.{yaml,json,service,toml} "$root/deploy"
cp -R "$source_dir/protocol/proto/rangelog" "$root/protocol/proto"

tar -C "$stage" --owner=0 --group=0 --numeric-owner -czf "$destination/$name.tar.gz" "$name"
(cd "$destination" && sha256sum "$name.tar.gz" >"$name.tar.gz.sha256")
echo "$destination/$name.tar.gz"
