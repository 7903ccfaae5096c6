#!/usr/bin/env bash
# Builds the Windows wheel, installs it in Windows's own Python, and runs the tests under wine.
# Its arguments go to pytest. It needs micromamba and wine.
source tests/platforms/common.sh
work=$PWD/build/windows
packages=$work/python/Lib/site-packages

# Wine's folder links to the whole disk, and setuptools would walk that if it lay in the checkout.
WINEPREFIX=$(mktemp -d)
trap 'wineserver --kill || true; rm -rf "$WINEPREFIX"' EXIT
# Wine's own C runtime lacks functions that NumPy calls, and Python there needs pipes for its output.
export WINEPREFIX WINEDEBUG=-all WINEDLLOVERRIDES='mscoree=;mshtml=;ucrtbase=n,b'
windows_python() {
    OPENBLAS_NUM_THREADS=1 wine "$work/python/python.exe" "$@" </dev/null 2>&1 | cat
}

fetch_python win-64 "$work/python"
test -d "$packages/numpy" || install_for win_amd64 "$packages" numpy
copy_tree "$work/tree"
(cd "$work/tree" && REPLAYMEM_WINDOWS_PYTHON=$work/python "$python" -W ignore setup.py --quiet \
    bdist_wheel --plat-name win_amd64 --dist-dir "$work/dist")
wheel=$(echo "$work"/dist/*.whl)
# pip weighs a requirement's conditions by this system, so it would miss colorama.
install_for win_amd64 "$packages" "${wheel}[test]" colorama pip

# Beside the source folder, the tests would import that and not the wheel.
rm -rf "$work/run"
mkdir "$work/run"
cp -r README.md CHANGELOG.md pyproject.toml benchmarks docs examples tests "$work/run"
cd "$work/run"
windows_python -m pip install --quiet --no-index --no-deps --force-reinstall "Z:$wheel"
# The test of the layers reads the Cython source, which a wheel lacks.
windows_python -m pytest -q --ignore tests/test_layers.py "${@:-tests}"
