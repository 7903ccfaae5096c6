"""A study: clips, the pairs to ask about, and every vote, in one file."""

from .records import Queries, StudyVotes
from .store import Study

__all__ = ["Queries", "Study", "StudyVotes"]
