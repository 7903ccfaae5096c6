"""Learning rewards from preferences: clips, simulated crowds, and a database of the answers."""

from .aggregation import Consensus, aggregate
from .batches import PrefBatch
from .clips import load_dqn_replay, sample_dqn_replay_clips
from .comparisons import pairs_from_ranking, pairs_from_ratings
from .crowd import Crowd, Votes
from .database import PrefDB
from .queries import choose_pairs, draw_pairs
from .receiver import PrefBuffer
from .scores import ClipScores, score_clips
from .segments import CompressedDict, Segment
from .study import Queries, Study, StudyVotes
from .teachers import teach

__all__ = [
    "ClipScores",
    "CompressedDict",
    "Consensus",
    "Crowd",
    "PrefBatch",
    "PrefBuffer",
    "PrefDB",
    "Queries",
    "Segment",
    "Study",
    "StudyVotes",
    "Votes",
    "aggregate",
    "choose_pairs",
    "draw_pairs",
    "load_dqn_replay",
    "pairs_from_ranking",
    "pairs_from_ratings",
    "sample_dqn_replay_clips",
    "score_clips",
    "teach",
]
