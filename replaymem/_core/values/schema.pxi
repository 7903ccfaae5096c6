# Maps nested dicts and tuples of values to a flat list of columns, and back.

cimport cython

from .shapes cimport Shape

import reprlib
from collections.abc import Mapping


@cython.final
@cython.auto_pickle(False)
cdef class Schema:
    """A `Column`, or a dict or tuple of schemas. Leaves are listed depth first."""

    def __cinit__(self, str name not None, content not None):
        self._name = name
        if isinstance(content, Column):
            self._leaf = content
        elif isinstance(content, dict):
            self._keys, self._children = tuple(content), tuple(content.values())
        else:
            self._children = tuple(content)

    def columns(self):
        if self._leaf is not None:
            return [self._leaf]
        return [column for child in self._children for column in (<Schema?>child).columns()]

    cdef object _parts(self, object value):
        """The value of each child."""
        if self._keys is None:
            if isinstance(value, (tuple, list)) and len(value) == len(self._children):
                return value
            raise ValueError(f"{self._name} must be a tuple of {len(self._children)}, "
                             f"got {reprlib.repr(value)}")
        if not (isinstance(value, dict) or isinstance(value, Mapping)):
            raise ValueError(f"{self._name} must be a dict with the keys {list(self._keys)}, "
                             f"got {reprlib.repr(value)}")
        parts = [value[key] for key in self._keys if key in value]
        if len(parts) == len(value) == len(self._keys):
            return parts
        faults = [f"lacks the key {key!r}" for key in self._keys if key not in value]
        faults += [f"has the unknown key {key!r}" for key in value if key not in self._keys]
        raise ValueError(f"{self._name} {' and '.join(faults)}; expected {list(self._keys)}")

    cdef int accept(self, object value, const Shape* leading, list leaves) except -1:
        """Check `value`, and append each leaf's array in its stored form."""
        cdef Py_ssize_t index
        if self._leaf is not None:
            leaves.append(self._leaf.accept(value, leading))
        elif self._children or value is not None:
            parts = self._parts(value)
            for index in range(len(self._children)):
                (<Schema>self._children[index]).accept(parts[index], leading, leaves)
        return 0

    cdef object output(self, const Shape* leading, object given, list leaves):
        """Arrays to gather into, nested like the schema and also appended to `leaves`."""
        cdef Py_ssize_t index
        if self._leaf is not None:
            array = self._leaf.output(leading, given)
            leaves.append(array)
            return array
        parts = None if given is FRESH else self._parts(given)
        built = {} if self._keys is not None else [None] * len(self._children)
        for index in range(len(self._children)):
            built[index if self._keys is None else self._keys[index]] = (
                (<Schema>self._children[index]).output(
                    leading, FRESH if parts is None else parts[index], leaves))
        return built if self._keys is not None else tuple(built)
