# Used from Cython only: see draw.pxd.
