# Only Cython can call it: see memory.pxd.
