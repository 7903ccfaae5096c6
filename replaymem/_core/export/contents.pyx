"""Reads a ring's contents whole, and puts them into a fresh one."""

cimport numpy as cnp

cnp.import_array()

include "views.pxi"
include "linked_rows.pxi"
include "episode_order.pxi"
include "packed_frames.pxi"
include "snapshot.pxi"
include "restore.pxi"
include "masses.pxi"
