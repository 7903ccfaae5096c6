"""Large writes to a study: many transactions, which others see all at once or not at all."""

import collections
import contextlib
import itertools
import multiprocessing
import os
import shutil
import signal
import sqlite3
import sys
import tempfile
import threading
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from replaymem.prefs import Crowd, Study, draw_pairs
from replaymem.prefs.labelling import leases
from replaymem.prefs.labelling.desk import Desk
from replaymem.prefs.study import listing, study_file, turns

from ..support.helpers import run_python
from ..support.machines import only_if
from ..support.studies import clip, frames, make_study

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def use_small_turns(monkeypatch):
    for name, value in {"_TURN_SECONDS": -1, "_PAUSE_SECONDS": 0, "_STEP_ROWS": 2}.items():
        monkeypatch.setattr(turns, name, value)
    monkeypatch.setattr(listing, "_PART_ROWS", 7)


def after_each_write(monkeypatch, action):
    """Runs `action` between transactions, where another process could."""
    write, busy = study_file.write, []

    def watched(*arguments):
        result = write(*arguments)
        if not busy:
            busy.append(True)
            action()
            busy.clear()
        return result

    monkeypatch.setattr(study_file, "write", watched)


def table(path, rows):
    path.write_text("left,right,choice,worker\n" + "".join(",".join(row) + "\n" for row in rows))
    return path


def held(study):
    """The votes as their workers saw them."""
    votes, queries = study.votes(), study.queries()
    pairs = dict(zip(queries.query, zip(queries.left, queries.right, strict=True), strict=True))
    return [
        (*pairs[query][:: -1 if swapped else 1], "left" if label != swapped else "right", worker)
        for query, worker, label, swapped in zip(*votes[:3], votes.swapped, strict=True)
    ]


ROWS = [(f"c{a}", f"c{b}", "left", f"w{n}") for n in range(3) for a, b in [(5, 1), (2, 3), (4, 5)]]


@pytest.fixture
def study(tmp_path, monkeypatch):
    study = make_study(tmp_path / "study")
    study.add_clips([clip(5)], [frames(5)])
    use_small_turns(monkeypatch)
    return study


@pytest.mark.parametrize(
    ("call", "after"),
    [
        (lambda s: s.import_votes(table(s.path.with_name("votes"), ROWS)), (5, 8, 9)),
        (lambda s: s.simulate(Crowd([1, 1]), 2), (5, 6, 12)),
        (lambda s: s.add_queries([("c5", f"c{n}") for n in range(1, 5)] * 2), (5, 10, 0)),
        (lambda s: s.add_clips(map(clip, range(4))), (9, 6, 0)),
    ],
)
def test_labellers_vote_during_a_large_write_and_see_it_whole(study, monkeypatch, call, after):
    desk, seen = Desk(study, None), []

    def look_and_vote():
        imported = sum(not name.startswith("labeller") for name in study.votes().worker)
        seen.append((len(study.clip_ids()), len(study.queries().query), imported))
        assert desk.vote(f"labeller {len(seen)}", "c1", "c2", "left")["kept"]

    after_each_write(monkeypatch, look_and_vote)
    call(study)
    assert seen.count((5, 6, 0)) >= 3
    assert set(seen) == {(5, 6, 0), after}
    assert len(study.votes().query) == len(seen) + after[2]


def import_until_killed(study_path, table_path, writes):
    monkeypatch, left = pytest.MonkeyPatch(), iter(range(writes - 1, -1, -1))
    use_small_turns(monkeypatch)
    study = Study(study_path)
    after_each_write(monkeypatch, lambda: next(left) or os.kill(os.getpid(), 9))
    study.import_votes(table_path)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("writes", range(1, 13))
def test_an_import_that_is_killed_leaves_all_or_nothing(study, tmp_path, writes):
    path = table(tmp_path / "votes", ROWS)
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    child = context.Process(target=import_until_killed, args=(study.path, path, writes))
    child.start()
    child.join()
    assert abs(child.exitcode) == 9 or (child.exitcode == 0 and writes > 3)
    before = held(study)
    assert before in ([], ROWS)
    assert Desk(study, 3).offer("new", [], 1)["remaining"] == (5 if before else 6)
    assert study.import_votes(path) == len(ROWS) - len(before)
    assert held(study) == ROWS
    with closing(sqlite3.connect(study.path)) as db:
        assert db.execute("SELECT count(*) FROM votes").fetchone() == (len(ROWS),)
    assert sorted(os.listdir(tmp_path)) == ["study", "votes"]  # noqa: PTH208


def test_two_imports_of_one_table_at_once_add_it_once(study, tmp_path):
    path, added = table(tmp_path / "votes", ROWS), []
    threads = [
        threading.Thread(target=lambda: added.append(study.import_votes(path))) for _ in "ab"
    ]
    for start_or_join in [threading.Thread.start, threading.Thread.join]:
        list(map(start_or_join, threads))
    assert (sorted(added), held(study)) == ([0, len(ROWS)], ROWS)


@pytest.mark.posix
def test_a_forked_child_does_not_keep_a_killed_writers_lock(study):
    source = """
        import os, signal, sys, replaymem as rm
        from replaymem.prefs.study import turns

        with turns.sole_writer(rm.prefs.Study(sys.argv[1]).path):
            if os.fork() == 0:
                signal.alarm(30)
                print(rm.prefs.Study(sys.argv[1]).add_clips([[1]])[0], flush=True)
            os._exit(0)
    """
    assert run_python(source, study.path) == "c6\n"


def test_a_late_refusal_takes_the_earlier_parts_back(study):
    with pytest.raises(ValueError, match="no clip 'c9'"):
        study.add_queries([("c5", f"c{n}") for n in [1, 2, 3, 4, 9]])
    assert study.add_queries([("c4", "c5")]).tolist() == [7]


def test_a_row_and_the_next_pair_take_the_same_work_at_any_size(tmp_path, monkeypatch):
    """Work is counted in instructions of SQLite's virtual machine."""
    connect, work = sqlite3.connect, collections.Counter()

    def counting(*arguments, **options):
        db = connect(*arguments, **options)
        db.set_progress_handler(lambda: work.update([stage]), 10)
        return db

    for clips in [12, 80]:
        study = make_study(tmp_path / str(clips), clips)
        pairs = study.clip_ids()[draw_pairs(clips, clips**2 // 3, seed=0)]
        rows = [(*pair, "left", f"w{n % clips**2}") for n, pair in enumerate(pairs.repeat(3, 0))]
        study.import_votes(table(tmp_path / "many", rows))
        desk = Desk(study, 5)
        with monkeypatch.context() as patch:
            patch.setattr(sqlite3, "connect", counting)
            stage = "import", clips
            study.import_votes(table(tmp_path / "one", [(*pairs[0], "tie", "ann")]))
            stage = "offer", clips
            desk.offer(desk.known_as("bo"), [], 3)
    for call in ["import", "offer"]:
        assert 0 < work[call, 80] < 1.5 * work[call, 12]


@pytest.mark.posix
def test_a_child_forked_during_a_call_reads_whole_and_locks_nobody_out(tmp_path):
    study, stop = make_study(tmp_path / "study", clips=40), threading.Event()

    def keep_reading():
        while not stop.is_set():
            study.queries()

    reader = threading.Thread(target=keep_reading)
    reader.start()
    try:
        for number in range(15):
            if (child := os.fork()) == 0:
                signal.alarm(30)
                try:
                    study.add_vote("c1", "c2", "left", "child")
                    os._exit(len(study.queries().query) != 780)
                finally:
                    os._exit(1)
            study.add_vote("c1", "c2", "left", f"parent {number}")
            assert os.waitpid(child, 0)[1] == 0
    finally:
        stop.set()
        reader.join()
    assert len(study.votes().query) == 30


@pytest.mark.parametrize("version", [1, 2])
def test_each_format_is_read_unchanged_and_then_written_to(data, tmp_path, version):
    path = Path(shutil.copy(data / f"study_format_{version}.db", tmp_path))
    study, before = Study(path), path.read_bytes()
    votes, worker = study.votes(), str(study.votes().worker[-1])
    assert (len(votes.query), sum(map(len, study.pref_dbs()))) == (4, 3)
    assert path.read_bytes() == before
    desk = Desk(study, 1)
    assert desk.known_as(worker.upper()) == worker
    assert [desk.offer(name, [], 3)["remaining"] for name in [worker, "new"]] == [2, 3]
    study.add_vote("c1", "c3", "left", "new")
    assert desk.offer("another", [], 3)["remaining"] == 2
    np.testing.assert_equal([column[:4] for column in study.votes()], list(votes))


class CutShortError(BaseException):
    """Nothing is cleaned up after it, as after a kill."""


def cut_short_after(writes):
    count = itertools.count(1)

    def note_write():
        if next(count) == writes:
            raise CutShortError

    return note_write


pairs = st.permutations([f"c{n}" for n in range(1, 6)]).map(lambda ids: tuple(ids[:2]))
votes = st.builds(
    lambda pair, *rest: (*pair, *rest),
    pairs,
    st.sampled_from(["left", "right"]),
    st.sampled_from(["ann", "bo", "cy"]),
)


def meaning(vote):
    left, right, choice, worker = vote
    return frozenset([left, right]), left if choice == "left" else right, worker


class StudyMachine(RuleBasedStateMachine):
    """A study and its page against a list of votes. The clip c5 has no frames."""

    def __init__(self):
        super().__init__()
        self.folder, self.patch = tempfile.TemporaryDirectory(), pytest.MonkeyPatch()
        use_small_turns(self.patch)
        self.study = Study(Path(self.folder.name, "study"))
        self.study.add_clips(map(clip, range(4)), map(frames, range(4)))
        self.study.add_clips([clip(5)])
        self.desk, self.pairs, self.votes, self.by_page = Desk(self.study, 2), set(), [], []
        self.offered_to = collections.defaultdict(set)
        self.better = {}  # of each attention check
        self.patch.setattr(leases, "SECONDS", 0)

    def teardown(self):
        self.patch.undo()
        self.folder.cleanup()

    def note(self, votes):
        self.votes += votes
        self.pairs |= {frozenset(vote[:2]) for vote in votes}

    @rule(vote=votes)
    def add_vote(self, vote):
        self.study.add_vote(*vote)
        self.note([vote])

    @rule(new=st.lists(pairs, min_size=1, max_size=4))
    def add_queries(self, new):
        self.study.add_queries(new)
        self.pairs |= set(map(frozenset, new))

    @rule(pair=pairs, writes=st.integers(1, 4))
    def add_check(self, pair, writes):
        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(CutShortError):
            after_each_write(patch, cut_short_after(writes))
            self.study.add_queries([pair], ["left"])
        turns.count_answers(self.study.path)
        if self.gold() != self.better or self.better.get(frozenset(pair)) == pair[0]:
            self.better[frozenset(pair)] = pair[0]
            self.pairs.add(frozenset(pair))

    def gold(self):
        sides = {query: both for query, *both in zip(*self.study.queries(), strict=True)}
        return {frozenset(sides[q]): sides[q][label == 0] for q, label in self.study.gold().items()}

    @rule(rows=st.lists(votes, min_size=1, max_size=6), writes=st.integers(1, 12))
    def import_votes(self, rows, writes):
        known, new = collections.Counter(map(meaning, self.votes)), []
        for row in rows:
            known[meaning(row)] -= 1
            new += [row] * (known[meaning(row)] < 0)

        with pytest.MonkeyPatch.context() as patch:
            after_each_write(patch, cut_short_after(writes))
            try:
                assert self.study.import_votes(table(Path(self.folder.name, "t"), rows)) == len(new)
            except CutShortError:
                new = new if len(self.study.votes().query) > len(self.votes) else []
        self.note(new)
        turns.count_answers(self.study.path)

    @rule(worker=st.sampled_from(["ann", "bo", "cy"]))
    def label(self, worker):
        answers = collections.Counter(frozenset(vote[:2]) for vote in self.votes)
        own = [frozenset(vote[:2]) for vote in self.votes if vote[3] == worker]
        left = {p for p in self.pairs if answers[p] < 2 or p in self.better}
        left = {p for p in left if "c5" not in p and p not in own}
        offer = self.desk.offer(worker, [], 3)
        offered = [(pair["left"]["id"], pair["right"]["id"]) for pair in offer["pairs"]]
        assert (offer["remaining"], offer["done"]) == (len(left), len(own))
        assert set(map(frozenset, offered)) <= left
        assert len(set(offered)) == min(len(left), 3)
        levels = [answers[p] for p in map(frozenset, offered) if p not in self.better]
        assert levels == sorted(answers[p] for p in left - self.better.keys())[: len(levels)]
        assert offer["unshown"] == sum("c5" in p for p in self.pairs)
        for pair in offer["pairs"]:
            self.offered_to[pair["query"]].add(worker)
        if offered:
            self.desk.vote(worker, *offered[0], "left")
            self.note([(*offered[0], "left", worker)])
            self.by_page.append((self.votes[-1], offer["pairs"][0]["query"]))

    @only_if(lambda self: self.by_page)
    @rule()
    def undo(self):
        vote, query = self.by_page.pop()
        if "stands" in self.desk.undo(vote[3], query):  # others have the pair, or have filled it
            others = [v for v in self.votes if {*v[:2]} == {*vote[:2]} and v[3] != vote[3]]
            assert len(others) + len(self.offered_to[query] - {vote[3]}) >= 2
        else:
            self.votes.remove(vote)

    @invariant()
    def holds_what_the_list_holds(self):
        assert (held(self.study), self.gold()) == (self.votes, self.better)
        assert set(map(frozenset, zip(*self.study.queries()[1:], strict=True))) == self.pairs


TestStudyMachine = pytest.mark.hypothesis(StudyMachine.TestCase)
TestStudyMachine.settings = settings(max_examples=settings().max_examples // 10)
