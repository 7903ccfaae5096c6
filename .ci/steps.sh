# What `run` and `run-long` share. They need Debian or Ubuntu, with Python, git, make and GCC.
set -euo pipefail
cd "$(dirname "$0")/.."
unset PYTHONDONTWRITEBYTECODE # the tests start Python hundreds of times
export PIP_COMPILE=false      # they import only a small part of what is installed
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# Redis, `ip`, a browser, and any further packages that are named.
install_programs() {
    local packages=(redis-server iproute2 "$@")
    command -v chromium google-chrome >/dev/null || packages+=(chromium)
    local root=(env DEBIAN_FRONTEND=noninteractive)
    ((EUID == 0)) || root=(sudo "${root[@]}")
    "${root[@]}" apt-get update -qq
    "${root[@]}" apt-get install -qq --no-install-recommends "${packages[@]}" >/dev/null
}

# A step's output is shown only if it fails.
step() {
    local log started=$SECONDS
    log=$(mktemp -p "$scratch")
    ("$@") >"$log" 2>&1 &
    wait $! || { cat "$log"; echo "FAILED: $*"; return 1; }
    echo "passed in $((SECONDS - started)) s: $* ($(tail -n 1 "$log"))"
}

# Runs two functions at once, each to its end or its first failure.
side_by_side() {
    "$1" &
    local first=$!
    "$2" &
    local status=0
    wait $! || status=$?
    wait $first
    return $status
}
