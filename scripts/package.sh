#!/usr/bin/env bash
# package.sh [DIR]: builds the release archive and its SHA-256 in DIR (target/dist), and prints its path.
# It runs on Linux, on macOS, and on Windows in the bash that comes with Git.
set -euo pipefail
destination=${1:-$(dirname "$0")/../target/dist}
mkdir -p "$destination"
destination=$(cd "$destination" && pwd)
cd "$(dirname "$0")/.."
cargo build --release --locked -p denforge >&2
host=$(rustc -vV | sed -n 's/^host: //p')
program=${CARGO_TARGET_DIR:-target}/release/denforge
[[ $host != *windows* ]] || program=$program.exe
name=denforge-$("$program" --version | cut -d' ' -f2)-$host

stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
root=$stage/$name
mkdir -p "$root"/{completions,scripts}
cp -r "$program" README.md CHANGELOG.md LICENSE-* docs "$root"
cp -r scripts/slurm "$root/scripts"
"$program" completions bash >"$root/completions/denforge.bash"
"$program" completions zsh >"$root/completions/_denforge"
"$program" completions fish >"$root/completions/denforge.fish"
"$program" completions powershell >"$root/completions/_denforge.ps1"

# The archive must not name the builder's account. macOS has other programs for both steps.
if [[ $host == *darwin* ]]; then
    anonymous=(--uid 0 --gid 0 --no-mac-metadata --no-xattrs)
    checksum=(shasum -a 256)
else
    anonymous=(--sort=name --owner=0 --group=0)
    checksum=(sha256sum)
fi
(
    cd "$stage"
    tar "${anonymous[@]}" --numeric-owner -czf "$name.tar.gz" "$name"
    "${checksum[@]}" "$name.tar.gz" >"$name.tar.gz.sha256"
)
mv "$stage/$name".tar.gz* "$destination"
echo "$destination/$name.tar.gz"
