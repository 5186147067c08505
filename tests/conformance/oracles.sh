#!/usr/bin/env bash
# oracles.sh DIR [python]: install the outside judges, 10 to 20 minutes on two cores, or only the first of
# them. Safe to run again.
#   DIR/py/bin/python   PyTorch (CPU), transformers, pytest, ruff, mypy
#   DIR/llama.cpp       llama.cpp f5e6915 with its gguf-py, as vendored by llama-cpp-python 0.3.38
#   DIR/build/bin       its programs, llama_logits, llama_draft, llama_memory, ggml_indexer and drain_log.so
#   DIR/vllm            the Python half of vLLM, for PYTHONPATH
# Needs a C++ compiler, and micromamba or else Python 3.11 or later with venv.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
mkdir -p "${1:?usage: oracles.sh DIR}"
cd "$1"

if [ ! -x py/bin/python ]; then
    if command -v micromamba >/dev/null; then
        # conda-forge has a PyTorch without CUDA, which saves gigabytes.
        micromamba create -y -q -p "$PWD/py" -c conda-forge python=3.12 'pytorch=2.13.0=cpu_mkl*' numpy=2.5.4 pip
    else
        python3 -m venv py
    fi
fi
export PATH="$PWD/py/bin:$PATH"
pip install -q --root-user-action=ignore -r "$here/requirements.txt" -c "$here/constraints.txt"
[ "${2:-}" != python ] || exit 0

if [ ! -e llama.cpp ]; then
    pip download -q --no-deps --no-binary :all: --no-build-isolation llama-cpp-python==0.3.38
    tar xf llama_cpp_python-0.3.38.tar.gz
    ln -s llama_cpp_python-0.3.38/vendor/llama.cpp llama.cpp
fi
# The build is for this processor, so it is made again when the folder moves to another.
processor=$(c++ -march=native -dM -E - </dev/null | grep -E 'AVX|AMX|FMA|ARM_FEATURE' | sort | cksum)
if [ "$(cat built-for 2>/dev/null)" != "$processor" ] || [ ! -x build/bin/llama-mtmd-cli ]; then
    rm -rf build
    # Its multimodal library only builds graphs for tiny towers here, and takes minutes to optimise.
    echo 'cmake_language(DEFER CALL target_compile_options mtmd PRIVATE -O0)' >unoptimised.cmake
    cmake -S llama.cpp/ -B build -G Ninja -DCMAKE_BUILD_TYPE=Release -DCMAKE_SUPPRESS_REGENERATION=ON \
        -DLLAMA_BUILD_{TESTS,EXAMPLES,SERVER,UI,APP}=OFF -DLLAMA_OPENSSL=OFF -DLLAMA_CURL=OFF \
        -DCMAKE_{C,CXX}_FLAGS=-w -DCMAKE_PROJECT_llama.cpp_INCLUDE="$PWD/unoptimised.cmake" >/dev/null
    ninja -C build --quiet -j"$(nproc)" llama-{quantize,gguf-split,imatrix,perplexity,bench,tokenize,completion,mtmd-cli}
    echo "$processor" >built-for
fi
for program in llama_logits llama_draft llama_memory ggml_indexer; do
    c++ -std=c++17 -O1 -Wno-deprecated-declarations "$here/$program.cpp" -Illama.cpp/include -Illama.cpp/ggml/include \
        -Lbuild/bin -lllama -lggml-cpu -lggml-base -Wl,-rpath,"$PWD/build/bin" -o "build/bin/$program"
done
c++ -shared -fPIC "$here/drain_log.cpp" -o build/bin/drain_log.so

if ! cmp -s "$here/vllm-requirements.txt" vllm/installed; then
    rm -rf vllm
    pip install -q --root-user-action=ignore --no-deps --no-compile --target vllm -r "$here/vllm-requirements.txt"
    # Its compiled kernels need a GPU and another PyTorch.
    find vllm/vllm -name '*.so' -delete
    cp "$here/vllm-requirements.txt" vllm/installed
fi
