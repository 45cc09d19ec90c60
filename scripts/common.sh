# shellcheck shell=bash
# Sourced by the other scripts. Leaves the shell in the repository's root.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
ROOT=$PWD

stage() { printf '\n== %s\n' "$*"; }

# Makes and activates .venv, with everything that the tests, examples and benchmarks import.
python_env() {
    if ! cmp -s tests/requirements.txt .venv/requirements.txt; then
        python3 -m venv .venv
        .venv/bin/pip install --quiet -r tests/requirements.txt
        cp tests/requirements.txt .venv/
    fi
    export VIRTUAL_ENV=$ROOT/.venv PATH=$ROOT/.venv/bin:$PATH PYO3_PYTHON=$ROOT/.venv/bin/python
}

# Makes target/frameworks, with the frameworks that .venv does not have.
frameworks_env() {
    cmp -s tests/frameworks-requirements.txt target/frameworks/requirements.txt && return
    python3 -m venv target/frameworks
    target/frameworks/bin/pip install --quiet --no-compile -r tests/frameworks-requirements.txt
    cp tests/frameworks-requirements.txt target/frameworks/requirements.txt
}

# shellcheck disable=SC2034
RUST_FEATURES=candle,image,safetensors
# The Python tests that need no download and no example.
# shellcheck disable=SC2034
FRAMEWORK_TESTS=(tests/python/test_{protocols,numpy,results,threads,frameworks,torch,torch_memory,result_memory,array_like,jax,ops,matrix}.py)

# conda_env NAME PACKAGE...: installs packages from conda-forge into target/conda/NAME.
conda_env() {
    local prefix=$ROOT/target/conda/$1
    [[ -e $prefix/packages && $(< "$prefix/packages") == "${*:2}" ]] && return
    micromamba create --yes --quiet --prefix "$prefix" -c conda-forge "${@:2}"
    echo "${*:2}" > "$prefix/packages"
}

# extension PACKAGE FOLDER [CARGO ARGUMENTS]: builds a Python extension into FOLDER.
extension() {
    local package=$1 folder=$2 profile=debug
    shift 2
    [[ " $* " == *" --release "* ]] && profile=release
    PYO3_BUILD_EXTENSION_MODULE=1 cargo build --locked --quiet -p "$package" "$@"
    install -D "target/$profile/lib${package//-/_}.so" "$folder/${package//-/_}.so"
}

# Prints the executables that `cargo test` or `cargo bench` builds for these arguments.
executables() {
    cargo "$@" --locked --no-run --message-format=json-render-diagnostics |
        python3 -c 'import json, sys
for line in map(json.loads, sys.stdin):
    if line.get("executable") and "example" not in line["target"]["kind"]: print(line["executable"])'
}

# Sets up nvcc for Candle's kernels, and links against the simulated driver in target/cuda/sim.
cuda_env() {
    local cuda=$ROOT/target/cuda
    export CUDA_HOME=$cuda/wheels/nvidia/cu13 CUDA_COMPUTE_CAP=90 NVCC=$ROOT/scripts/nvcc-ptx-only
    if [[ ! -e $CUDA_HOME/lib/libcudart.so ]]; then
        python3 -m pip install --quiet --upgrade --target "$cuda/wheels" nvidia-cuda-nvcc==13.0.88 \
            nvidia-nvvm==13.0.88 nvidia-cuda-crt==13.0.88 nvidia-cuda-runtime==13.0.96 nvidia-cuda-cccl==13.0.85
        ln -sf libcudart.so.13 "$CUDA_HOME/lib/libcudart.so"
    fi
    SIM=$cuda/sim
    tests/cuda/sim/build "$SIM"
    export PATH=$CUDA_HOME/bin:$PATH LIBRARY_PATH=$SIM:$CUDA_HOME/lib
}
