# Maps nested dicts and tuples of values to a flat list of columns, and back.

cimport cython

from .shapes cimport Shape

import reprlib
from collections.abc import Mapping

from ..._util.coerce import brief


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
            self._named = type(content) if hasattr(content, "_fields") else None
        self._leaf_count = len(self.columns())

    def columns(self):
        if self._leaf is not None:
            return [self._leaf]
        return [column for child in self._children for column in (<Schema?>child).columns()]

    def paths(self):
        """The keys that lead to each leaf. In a tuple they are indexes."""
        if self._leaf is not None:
            return [()]
        keys = range(len(self._children)) if self._keys is None else self._keys
        return [(key, *path) for key, child in zip(keys, self._children) for path in child.paths()]

    cdef object _parts(self, object value):
        """The value of each child."""
        if self._keys is None:
            if not (isinstance(value, (tuple, list)) and len(value) == len(self._children)):
                raise ValueError(f"{self._name} must be a tuple of {len(self._children)}, "
                                 f"got {reprlib.repr(value)}")
            if self._named is not None and (
                    getattr(value, "_fields", self._named._fields) != self._named._fields):
                raise ValueError(f"{self._name} has the names {brief(value._fields)}, "
                                 f"expected {brief(self._named._fields)}")
            return value
        if not isinstance(value, dict):
            if not isinstance(value, Mapping):
                raise ValueError(f"{self._name} must be a dict with the keys "
                                 f"{brief(list(self._keys))}, got {reprlib.repr(value)}")
            value = dict(value)  # by its keys: a TensorDict counts and iterates over its rows
        parts = [value[key] for key in self._keys if key in value]
        if len(parts) == len(value) == len(self._keys):
            return parts
        faults = [f"lacks the key {brief(key)}" for key in self._keys if key not in value][:2]
        faults += [f"has the unknown key {brief(k)}" for k in value if k not in self._keys][:2]
        raise ValueError(f"{self._name} {' and '.join(faults)}; expected {brief(list(self._keys))}")

    cdef object _tuple(self, list parts):
        return tuple(parts) if self._named is None else self._named._make(parts)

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
        return built if self._keys is not None else self._tuple(built)

    cdef int accept_some(self, object value, const Shape* leading, list leaves) except -1:
        """As `accept`, but a dict may lack keys and a tuple hold None. Their leaves are None."""
        cdef Schema child
        cdef Py_ssize_t index
        if self._leaf is not None:
            return self.accept(value, leading, leaves)
        if self._keys is None:
            parts = [FRESH if part is None else part for part in self._parts(value)]
        elif isinstance(value, Mapping):
            parts = self._parts({**dict.fromkeys(self._keys, FRESH), **value})
        else:
            parts = self._parts(value)
        for index in range(len(self._children)):
            child = <Schema>self._children[index]
            if parts[index] is FRESH:
                leaves += [None] * child._leaf_count
            else:
                child.accept_some(parts[index], leading, leaves)
        return 0

    cdef object output_some(self, const Shape* leading, object picks, object given, list leaves):
        """As `output`, for the leaves that `picks` has true, or for all if it is True.

        The others are None in `leaves` and in a tuple, and absent from a dict.
        """
        cdef Schema child
        cdef Py_ssize_t start = 0
        if picks is True or (picks and all(picks)):
            return self.output(leading, given, leaves)
        if not any(picks):
            leaves += [None] * self._leaf_count
            return None
        parts = []
        if given is FRESH:
            held = [FRESH] * len(self._children)
        else:
            held = self._parts({**dict.fromkeys(self._keys), **given} if self._keys else given)
        for child in self._children:
            parts.append(child.output_some(leading, picks[start:start + child._leaf_count],
                                           held[len(parts)], leaves))
            start += child._leaf_count
        if self._keys is None:
            return self._tuple(parts)
        return {key: part for key, part in zip(self._keys, parts) if part is not None}
