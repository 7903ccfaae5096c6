# Only Cython can call it: see staging.pxd.
