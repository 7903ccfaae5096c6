"""The fields of a transition, as columns and as the schemas that nest them."""

cimport numpy as cnp

cnp.import_array()

include "convert.pxi"
include "outputs.pxi"
include "column.pxi"
include "schema.pxi"
