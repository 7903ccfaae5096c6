"""The hot methods of the two faces, with no Python frame between a caller and the ring."""
