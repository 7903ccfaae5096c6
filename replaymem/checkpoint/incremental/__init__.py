"""A checkpoint as a folder, in which each member is cut into pieces that are named by checksum.

A save reads the whole buffer, and writes the pieces that the folder lacks. So it need know nothing
of what the buffer has been through, or of who saved there before.
"""

from .reading import FolderReader
from .writing import write

__all__ = ["FolderReader", "write"]
