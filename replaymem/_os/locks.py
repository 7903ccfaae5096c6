"""Advisory locks on files and folders, which end with their process."""

import sys

if sys.platform == "win32":
    from .locks_windows import locked, locked_by_name
else:
    from .locks_posix import locked, locked_by_name
    from .locks_posix import share as share

__all__ = ["locked", "locked_by_name"]
