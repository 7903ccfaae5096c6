"""A buffer's fields and options as checked plain data, and as Gymnasium's spaces."""
