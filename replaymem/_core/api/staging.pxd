from ..values.columns cimport Column

cdef tuple stage_episode(Column state, Column action, Column reward, initial_state, sequence)
