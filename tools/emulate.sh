#!/usr/bin/env bash
# Runs a Python of another system on an x86 Debian: `tools/emulate.sh windows -m pytest`, or `tools/emulate.sh arm …`.
# The first call builds it, which needs root and micromamba. It shows that code is right there, never how fast it is.
set -euo pipefail
project=$(realpath "$(dirname "$0")/..") system=$1
home=${PERMLM_EMULATORS:-$project/build}/$system
shift

# Takes the platform's name for conda, its name for uv, and a version of torch. Neither tool runs the Python it installs.
install_python() {
  CONDA_OVERRIDE_GLIBC=2.36 micromamba create --quiet --yes --prefix "$home/python" --platform "$1" -c conda-forge python=3.11
  python3 -m pip install --quiet --upgrade --target "$home/uv" uv
  grep -v '^torch==' "$project/constraints.txt" > "$home/constraints.txt"
  "$home/uv/bin/uv" pip install --quiet --compile-bytecode --target "$home/site" --python-platform "$2" --python-version 3.11 \
    --constraints "$home/constraints.txt" --requirements "$project/pyproject.toml" --extra dev "torch==$3"
}

case $system in
  windows)
    # numpy needs Microsoft's own C library, and OpenMP must not ask Wine about NUMA nodes.
    export WINEPREFIX=$home/wine WINEDEBUG=-all WINEDLLOVERRIDES='ucrtbase=n,b;winedbg.exe=d' KMP_AFFINITY=disabled LC_ALL=C.UTF-8
    export HF_HUB_DISABLE_SYMLINKS=1  # Wine says that it has made a link, and makes none
    if [ ! -e "$home/ready" ]; then
      apt-get install -y -qq --no-install-recommends wine wine64 gcc-mingw-w64-x86-64-win32
      install_python win-64 x86_64-pc-windows-msvc 2.13.0
      # Programs in Rust, such as tokenizers, take random bytes from a library that Wine 8 lacks.
      echo 'unsigned char SystemFunction036(void *, unsigned long);
            int ProcessPrng(void *bytes, unsigned long long count) { return SystemFunction036(bytes, count); }' |
        x86_64-w64-mingw32-gcc -shared -x c - -o "$home/python/bcryptprimitives.dll" -ladvapi32
      wine winecfg -v win10
      touch "$home/ready"
    fi
    export WINEPATH="Z:$home/python;Z:$home/python/Library/bin" PYTHONPATH="Z:$project/src;Z:$home/site"
    wine "$home/python/python.exe" "$@" 2>&1 | cat  # Wine's console garbles a terminal
    ;;
  arm)
    if [ ! -e "$home/ready" ]; then
      apt-get install -y -qq --no-install-recommends qemu-user-static libc6-arm64-cross libstdc++6-arm64-cross
      install_python linux-aarch64 aarch64-manylinux_2_28 2.8.0  # the oldest that permlm accepts
      touch "$home/ready"
    fi
    export QEMU_LD_PREFIX=/usr/aarch64-linux-gnu PYTHONPATH=$project/src:$home/site
    exec qemu-aarch64-static "$home/python/bin/python3.11" "$@"
    ;;
  *)
    echo "The system must be windows or arm, not $system." >&2
    exit 2
    ;;
esac
