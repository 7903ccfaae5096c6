"""The selectors, each of which is one way of choosing anchors."""
