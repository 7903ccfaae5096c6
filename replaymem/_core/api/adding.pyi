# Only Cython can call it: see adding.pxd.
