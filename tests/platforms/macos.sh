#!/usr/bin/env bash
# Compiles and links every extension for macOS on Arm. It runs nothing, and needs micromamba.
source tests/platforms/common.sh
work=$PWD/build/macos

fetch_python osx-arm64 "$work/python"
test -d "$work/numpy" || install_for macosx_14_0_arm64 "$work" numpy

copy_tree "$work/tree"
cd "$work/tree"
zig="$python -m ziglang cc -target aarch64-macos"
CC=$zig LDSHARED="$zig -shared -undefined dynamic_lookup" \
    CFLAGS="-I$work/python/include/python$version -I$work/numpy/_core/include -Werror=implicit-function-declaration" \
    "$python" setup.py --quiet build_ext --inplace

# Each source must have become a 64-bit Mach-O file for Arm.
shopt -s globstar
for source in replaymem/**/*.pyx; do
    test "$(od -An -tx1 -N8 "${source%.pyx}".*.so)" = " cf fa ed fe 0c 00 00 01"
    echo "linked $source"
done
