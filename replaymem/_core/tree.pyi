# Used from Cython only: see tree.pxd.
