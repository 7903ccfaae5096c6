"""Ratios to rivals, each measured in one run."""
