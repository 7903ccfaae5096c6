"""Runs the property tests on fresh seeds until the time is up: python -m tests.soak MINUTES."""

import os
import subprocess
import sys
import time


def main(minutes):
    deadline = time.monotonic() + 60 * minutes
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-m", "hypothesis", "tests"]
    rounds = 0
    while not rounds or time.monotonic() < deadline:
        result = subprocess.run(command, env={**os.environ, "HYPOTHESIS_PROFILE": "soak"})
        if result.returncode:
            return result.returncode
        rounds += 1
    print(f"no failure in {rounds} rounds")
    return 0


if __name__ == "__main__":
    sys.exit(main(float(sys.argv[1])))
