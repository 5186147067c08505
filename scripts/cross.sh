#!/usr/bin/env bash
# cross.sh [STEP...]: checks denforge for other systems, on x86-64 Debian or Ubuntu. The default is every step.
#   lint         clippy for Arm Linux, macOS and Windows, and actionlint on the release workflow
#   arm-kernels  the kernels' tests under qemu
#   arm          a tiny model through `quantize` and `verify` under qemu, exchanged with this machine's build
#   windows      the tests under wine, and the same exchange
# It installs what it needs: Rust for the targets with micromamba, in $DENFORGE_CROSS, and the rest with apt.
set -euo pipefail
cd "$(dirname "$0")/.."
tools=${DENFORGE_CROSS:-$HOME/.cache/denforge/cross}
built=$PWD/target/cross
# The newest that conda-forge has for all three targets.
rust=1.94.0
arm=aarch64-unknown-linux-gnu
mac=aarch64-apple-darwin
windows=x86_64-pc-windows-msvc
qemu=(qemu-aarch64 -L /usr/aarch64-linux-gnu)

install() {
    dpkg -s "$@" >/dev/null 2>&1 && return
    local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq)
    [ "$(id -u)" = 0 ] || apt=(sudo "${apt[@]}")
    "${apt[@]}" update
    "${apt[@]}" install -y --no-install-recommends "$@" >/dev/null
}

cross() {
    [ -x "$tools/rust/bin/actionlint" ] || micromamba create -y -q -p "$tools/rust" -c conda-forge \
        rust=$rust rust-std-{$arm,$mac,$windows}=$rust actionlint=1.7.12
    PATH=$tools/rust/bin:$PATH CARGO_TARGET_DIR=$built cargo "$1" --locked "${@:2}"
}

for_arm() {
    install qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross
    CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc \
        CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="${qemu[*]}" cross "$1" --release --target $arm "${@:2}"
}

# Microsoft's libraries may not be installed here, so MinGW's stand in for them.
for_windows() {
    install wine wine64 gcc-mingw-w64-x86-64 clang lld llvm
    export WINEPREFIX=$tools/wine WINEDEBUG=-all
    export WINE_LIBRARIES=$built/libraries WINEPATH=$built/libraries
    mkdir -p "$WINE_LIBRARIES"
    for library in /usr/x86_64-w64-mingw32/lib/lib*.a; do
        local name=${library##*/lib}
        [ -e "$WINE_LIBRARIES/${name%.a}.lib" ] || ln -s "$library" "$WINE_LIBRARIES/${name%.a}.lib"
    done
    echo '!<arch>' >"$WINE_LIBRARIES/legacy_stdio_definitions.lib"
    llvm-dlltool -m i386:x86-64 -d scripts/wine/exceptions.def -l "$WINE_LIBRARIES/exceptions.lib"
    x86_64-w64-mingw32-gcc -shared scripts/wine/random.c -o "$WINE_LIBRARIES/bcryptprimitives.dll"
    clang --target=$windows -c scripts/wine/runtime.s -o "$WINE_LIBRARIES/runtime.obj"
    CC_x86_64_pc_windows_msvc=x86_64-w64-mingw32-gcc AR_x86_64_pc_windows_msvc=llvm-lib \
        CARGO_TARGET_X86_64_PC_WINDOWS_MSVC_LINKER=$PWD/scripts/wine/lld-link \
        CARGO_TARGET_X86_64_PC_WINDOWS_MSVC_RUNNER=wine cross "$1" --release --target $windows "${@:2}"
}

# Each build verifies what the other wrote. The arguments run the other system's.
exchange() {
    cargo build --release --locked --bins --tests
    local here=$PWD/target/release/denforge
    local scratch=$built/exchange
    rm -rf "$scratch"
    mkdir -p "$scratch"
    cp -r tests/fixtures/0962f2b/source "$scratch"
    (
        cd "$scratch"
        # A chat template runs in a new process, which qemu cannot start unless the kernel is set up for it.
        echo '{"eos_token": "<|end|>"}' >source/tokenizer_config.json
        local quick=(--ctx 64 --windows 4 --activations int8)
        for file in nvfp4.gguf nvfp4.den q4_0.gguf; do
            local job=(quantize source --type "${file%.*}" --calib-tokens 1024 "${quick[@]}")
            "$here" "${job[@]}" -o "here-$file"
            "$@" "${job[@]}" -o "there-$file"
            "$here" verify "there-$file" --reference source "${quick[@]}"
            "$@" verify "here-$file" --reference source "${quick[@]}"
        done
        "$here" convert source -o here.gguf
        "$@" convert source -o there.gguf
        cmp here.gguf there.gguf
    )
}

for step in ${@:-lint arm-kernels arm windows}; do
    case $step in
    lint)
        for target in $arm $mac $windows; do
            # Nothing is linked, so ring's C need not be compiled.
            cross clippy --config "target.$target.ring_core_0_17_14_.rustc-link-lib=[]" \
                --target $target --all-targets -- -D warnings
        done
        "$tools/rust/bin/actionlint" .github/workflows/*.yml
        ;;
    arm-kernels) for_arm test -p denforge-kernels ;;
    arm)
        for_arm build -p denforge
        exchange "${qemu[@]}" "$built/$arm/release/denforge"
        ;;
    windows)
        for_windows test --no-fail-fast
        exchange wine "$built/$windows/release/denforge-under-test.exe"
        ;;
    *)
        echo "cross.sh: there is no step $step; the steps are lint, arm-kernels, arm and windows" >&2
        exit 2
        ;;
    esac
done
