#!/usr/bin/env bash
# Makes an emulated Arm board in the folder $1: QEMU, an arm64 Python, numpy and the executorch wheel.
# It has no torch and no etprof. `$1/cortex-a53` and `$1/cortex-a76` start its Python on that CPU.
set -euo pipefail
repo=$(cd "$(dirname "$0")/../../.." && pwd)
mkdir -p "$1"
board=$(cd "$1" && pwd)

create() {
    micromamba create --quiet --yes --override-channels --channel conda-forge "$@" > /dev/null
}
create --prefix "$board/qemu" qemu-execve-aarch64=10
CONDA_OVERRIDE_GLIBC=2.28 create --prefix "$board/python" --platform linux-aarch64 python=3.11 libstdcxx

# The wheel's Python binding does not import without libcudart.
"${UV:-uv}" pip install --quiet --no-deps --constraint "$repo/constraints.txt" \
    --python-platform aarch64-manylinux_2_28 --python-version 3.11 --compile-bytecode \
    --target "$board/python/lib/python3.11/site-packages" executorch numpy 'nvidia-cuda-runtime<14'

for cpu in cortex-a53 cortex-a76; do
    cat > "$board/$cpu" <<SCRIPT
#!/bin/sh
exec "$board/qemu/bin/qemu-execve-aarch64" -cpu $cpu -L "$board/qemu/aarch64-conda-linux-gnu/sysroot" \\
    -E LD_LIBRARY_PATH="$board/python/lib" "$board/python/bin/python3.11" "\$@"
SCRIPT
    chmod +x "$board/$cpu"
done
