"""The asv suite, and `python -m benchmarks` for ratios side by side."""
