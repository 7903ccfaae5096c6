# Only Cython can call it: see updating.pxd.
