# Only Cython can call it: see reading.pxd.
