# Used from Cython only: see arrays.pxd.
