# Used from Cython only: see resolve.pxd.
