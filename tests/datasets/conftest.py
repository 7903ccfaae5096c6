from .writers import any_layout  # noqa: F401
