"""Where pickles look for `Mixture`."""

from .compose.mixture import Mixture

__all__ = ["Mixture"]
