#!/usr/bin/env bash
# Cross-compiles one wheel on x86-64 Linux, and audits it. `make wheels` sets up what it needs in build/.
#
#     wheel.sh PLATFORM PYTHON OUT      as in: wheel.sh win-64 3.12 dist
set -euo pipefail
platform=$1 version=$2 out=$3
digits=${version/./}
host=$PWD/build/pythons/linux-64-$version target=$PWD/build/pythons/$platform-$version
unaudited=build/wheels/$platform-$version/unaudited
export PATH=$host/bin:$PWD/build/compilers/bin:$PATH

# The two wheels of a platform have the same kernels, which ccache then compiles once.
export CCACHE_DIR=$PWD/build/ccache CCACHE_BASEDIR=$PWD CCACHE_NOHASHDIR=1
cmake=(-DCMAKE_CXX_COMPILER_LAUNCHER=ccache "-DPython_INCLUDE_DIR=$target/include/python$version")
zig=("-DCMAKE_CXX_COMPILER=$PWD/scripts/zig-c++" "-DCMAKE_AR=$PWD/scripts/zig-ar" -DCMAKE_RANLIB=/bin/true)

case $platform in
linux-64 | linux-aarch64)
  arch=${platform#linux-}
  arch=${arch/#64/x86_64}
  export _PYTHON_HOST_PLATFORM=linux_$arch SETUPTOOLS_EXT_SUFFIX=.cpython-$digits-$arch-linux-gnu.so
  # These compilers link against glibc 2.28. Their C++ library is newer, so the module has a private copy.
  export CXX=$arch-conda-linux-gnu-g++ LDFLAGS="-static-libstdc++ -Wl,--exclude-libs,ALL"
  cmake+=(-DCMAKE_SYSTEM_NAME=Linux "-DCMAKE_SYSTEM_PROCESSOR=$arch")
  ;;
win-64)
  export _PYTHON_HOST_PLATFORM=win_amd64 SETUPTOOLS_EXT_SUFFIX=.cp$digits-win_amd64.pyd LDFLAGS=-s
  cmake+=("${zig[@]}" -DCMAKE_SYSTEM_NAME=Windows -DCMAKE_CXX_COMPILER_TARGET=x86_64-windows-gnu
    "-DPython_INCLUDE_DIR=$target/include" "-DPython_LIBRARY=$target/libs/python$digits.lib"
    "-DPython_SABI_LIBRARY=$target/libs/python3.lib" -DNB_SUFFIX_S=.pyd)
  ;;
osx-arm64)
  export _PYTHON_HOST_PLATFORM=macosx_11_0_arm64 SETUPTOOLS_EXT_SUFFIX=.cpython-$digits-darwin.so
  cmake+=("${zig[@]}" -DCMAKE_SYSTEM_NAME=Darwin -DCMAKE_CXX_COMPILER_TARGET=aarch64-macos.11.0)
  ;;
*)
  echo "$platform is not linux-64, linux-aarch64, win-64 or osx-arm64." >&2
  exit 2
  ;;
esac
cmake+=("-DNB_SUFFIX=$SETUPTOOLS_EXT_SUFFIX") # nanobind would ask the Python that runs the build.

rm -rf "$unaudited"
CMAKE_ARGS="${cmake[*]}" TORCH_LM_REQUIRE_NATIVE=1 TORCH_LM_CUDA=OFF \
  python -m pip wheel . --verbose --no-deps --no-build-isolation --wheel-dir "$unaudited" \
  --config-settings "build-dir=build/wheels/$platform-$version"

[[ $version == 3.11 ]] || abi3audit --strict --verbose "$unaudited"/*.whl
if [[ $platform == linux-* ]]; then
  auditwheel repair --only-plat --wheel-dir "$out" "$unaudited"/*.whl # It names the oldest glibc that will do.
else
  install -D --mode 644 --target-directory "$out" "$unaudited"/*.whl
fi
