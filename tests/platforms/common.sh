# What building for another system takes: its Python, its packages, and a copy of the tree.
set -euo pipefail
python=$PWD/.venvs/zig/bin/python
version=$("$python" -c 'import sysconfig; print(sysconfig.get_python_version())')

# fetch_python PLATFORM FOLDER, with conda-forge's name for the platform
fetch_python() {
    test -d "$2" || micromamba create --quiet --yes --platform "$1" --prefix "$2" \
        --override-channels --channel conda-forge "python=$version"
}

# install_for PLATFORM FOLDER REQUIREMENT..., with pip's name for the platform
install_for() {
    "$python" -m pip install --quiet --upgrade --no-compile --only-binary :all: \
        --platform "$1" --target "$2" "${@:3}"
}

# copy_tree FOLDER, which keeps the dates of files, so that only what changed is compiled again
copy_tree() {
    rm -rf "$1/replaymem"
    mkdir -p "$1"
    tar -c --exclude='*.so' --exclude='*.pyd' --exclude=__pycache__ \
        setup.py pyproject.toml README.md replaymem | tar -x -C "$1"
}
