"""Holds the working tree to the promises of each release: `make releases`."""
