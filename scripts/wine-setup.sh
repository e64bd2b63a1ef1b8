#!/usr/bin/env bash
# Sets up build/wine: Wine, from Debian's or Ubuntu's packages if it is missing, and a Windows Python.
set -euo pipefail
python=build/wine/python

if ! command -v wine >/dev/null; then
  as_root=(env DEBIAN_FRONTEND=noninteractive)
  ((EUID == 0)) || as_root=(sudo "${as_root[@]}")
  "${as_root[@]}" apt-get update
  "${as_root[@]}" apt-get install --yes --no-install-recommends wine wine64
fi

rm -rf build/wine
micromamba create --yes --quiet --prefix "$PWD/$python" --platform win-64 --channel conda-forge python=3.12
scripts/wine winecfg -v win10

# Wine 8 lacks WMI and CopyFile2, which Python can do without, and ProcessPrng, which Rust's programs need.
rm "$python/DLLs/_wmi.pyd"
echo 'import _winapi; del _winapi.CopyFile2' >"$python/Lib/sitecustomize.py"
cat >build/wine/bcryptprimitives.c <<'END'
unsigned char SystemFunction036(void* buffer, unsigned long size);
__declspec(dllexport) int ProcessPrng(void* buffer, __SIZE_TYPE__ size) { return SystemFunction036(buffer, size); }
END
python-zig cc --target=x86_64-windows-gnu -shared -s build/wine/bcryptprimitives.c -ladvapi32 \
  -o "$python/bcryptprimitives.dll"
