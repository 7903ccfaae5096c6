# Only Cython can call it: see accepting.pxd.
