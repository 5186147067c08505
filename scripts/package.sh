#!/usr/bin/env bash
# package.sh [DIR]: builds the release archive and its SHA-256 in DIR (target/dist), and prints its path.
set -euo pipefail
destination=$(realpath -m -- "${1:-$(dirname "$0")/../target/dist}")
cd "$(dirname "$0")/.."
cargo build --release --locked -p denforge >&2
program=${CARGO_TARGET_DIR:-target}/release/denforge
name=denforge-$("$program" --version | cut -d' ' -f2)-$(rustc -vV | sed -n 's/^host: //p')

stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
root=$stage/$name
mkdir -p "$root"/{completions,scripts} "$destination"
cp -r "$program" README.md CHANGELOG.md LICENSE-* docs "$root"
cp -r scripts/slurm "$root/scripts"
"$program" completions bash >"$root/completions/denforge.bash"
"$program" completions zsh >"$root/completions/_denforge"
"$program" completions fish >"$root/completions/denforge.fish"

tar -C "$stage" --sort=name --owner=0 --group=0 --numeric-owner -czf "$stage/$name.tar.gz" "$name"
(cd "$stage" && sha256sum "$name.tar.gz" >"$name.tar.gz.sha256")
mv "$stage/$name".tar.gz* "$destination"
echo "$destination/$name.tar.gz"
