#!/usr/bin/env bash
# Builds the `rangelog` of a commit, unless that has been done, and prints its path.
#
#   tests/releases/build.sh COMMIT
set -euo pipefail

top=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
commit=$(git -C "$top" rev-parse --verify --short=12 "${1:?name a commit}^{commit}")
home=$top/target/releases/$commit
if [ ! -x "$home/rangelog" ]; then
    mkdir -p "$home/source"
    git -C "$top" archive "$commit" | tar -x -C "$home/source"
    export CARGO_PROFILE_DEV_OPT_LEVEL=0 CARGO_PROFILE_DEV_DEBUG=0
    (cd "$home/source" && cargo build --locked --package rangelog --target-dir target >&2)
    mv "$home/source/target/debug/rangelog" "$home/rangelog"
    rm -rf "$home/source"
fi
echo "$home/rangelog"
