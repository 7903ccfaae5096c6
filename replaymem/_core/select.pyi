# Used from Cython only: see select.pxd.
