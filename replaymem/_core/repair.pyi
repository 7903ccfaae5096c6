# Used from Cython only: see ring.pxd.
