"""`Text`. The buffer's state machine and the kill tests have it too."""

import copy
import enum
import json
import multiprocessing
import pickle
import threading
import zipfile

import numpy as np
import pytest

from replaymem import (
    Field,
    Mixture,
    PrefDB,
    RateLimit,
    ReplayBuffer,
    Rollout,
    Text,
    datasets,
    hindsight,
    prefs,
)
from replaymem._core.export import contents as ring
from replaymem._core.store import layout
from replaymem._files import mapped_file, versions
from replaymem.cli import main
from replaymem.protocol import BasicReplay

from ..fuzz import sealed
from ..support.buffer_model import TEXTS
from ..support.helpers import scalar_buffer
from ..support.saves import contents, held_save, started

NUMBER, LIMIT = Field((), "float32"), 1 << 20


def text_buffer(capacity=16, **options):
    return scalar_buffer(capacity, extras={"task": Text()}, **options)


def extend(buffer, tasks, count=None):
    """Each row's observation is its id."""
    obs = buffer.stats()["added"] + np.arange(count or len(tasks))
    return buffer.extend(obs, obs, obs, obs + 1, obs < 0, extras={"task": tasks})


def holding(tasks, capacity=16, **options):
    extend(buffer := text_buffer(capacity, **options), tasks)
    return buffer


def tasks_of(buffer):
    found = buffer.take(buffer.ids()).extras["task"]
    assert found.dtype == object
    assert {type(text) for text in found} <= {str}
    return found.tolist()


def stored(buffer):
    return buffer._engine.usage()[1]["texts"]


def test_any_str_comes_back_exactly(tmp_path):
    texts = [*TEXTS, "\udfff\ud800", "é" * (LIMIT // 2), "\0" * LIMIT, "Straße 茶"]
    (buffer := holding(texts)).save(tmp_path / "saved")
    for each in [buffer, ReplayBuffer.load(tmp_path / "saved"), copy.deepcopy(buffer)]:
        assert tasks_of(each) == texts


def test_texts_come_in_any_container_and_as_any_subclass():
    class Task(str, enum.Enum):
        PUSH = "push"

    class Agreeable(str):
        __eq__, __hash__ = lambda *_: True, lambda _: 0

    buffer = text_buffer()
    for tasks in [("a", np.str_("b")), np.array(["c", "d"]), [Task.PUSH, *map(Agreeable, "ef")]]:
        extend(buffer, tasks)
    assert tasks_of(buffer) == ["a", "b", "c", "d", "push", "e", "f"]


def test_one_text_serves_a_whole_call():
    buffer, two = text_buffer(num_envs=2), [0, 0]
    buffer.add(0, 0, 0, 1, False, extras={"task": "add"})
    buffer.add_vector(two, two, two, two, two, two, extras={"task": "vector"})
    extend(buffer, "extend", 2)
    buffer.add_episode([0, 1, 2], two, two, extras={"task": "episode"})
    Rollout(buffer, two).step(two, two, two, two, [True, False], extras={"task": "rollout"})
    assert buffer.update([[0], [1]], extras={"task": "update"}) == 2
    assert tasks_of(buffer) == [
        *["update"] * 2, "vector", *["extend"] * 2, *["episode"] * 2, "rollout"
    ]  # fmt: skip
    assert stored(buffer) == 5


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (None, "must be str, got NoneType"),
        (b"ab", "must be str, got bytes"),
        (["new", 7], "must be str, got int 7"),
        (["new", ["a"]], "must be str, got list"),
        (np.zeros(2), "must be str, got float"),
        (["new"], r"has shape \(1,\), expected \(2,\) or one str"),
        (np.ma.array(["new", "b"], mask=[0, 1]), "has masked values"),
        (["new", "é" * (LIMIT // 2) + "!"], "has 1,048,577 bytes as UTF-8, and the limit is"),
    ],
)
def test_anything_else_is_refused_and_nothing_changes(bad, cause):
    before = contents(buffer := holding(["a", "b"], 2)), buffer.nbytes
    mix = Mixture([buffer, holding(["c"])], [1, 1])
    for call in [
        lambda: extend(buffer, bad, 2),
        lambda: buffer.update([0, 1], extras={"task": bad}),
        lambda: mix.update([0, 1], extras={"task": bad}),
    ]:
        with pytest.raises(ValueError, match=rf"^extras\['task'\] {cause}"):
            call()
    with pytest.raises(ValueError, match="never issued"):
        buffer.update([0, 9], extras={"task": "new"})
    assert (contents(buffer), buffer.nbytes) == before


def test_only_extras_hold_text_and_none_is_summed():
    with pytest.raises(ValueError, match=r"obs\['task'\] is a Text, and only extras"):
        ReplayBuffer(9, {"task": Text()}, NUMBER)
    with pytest.raises(ValueError, match="action is a Text"):
        ReplayBuffer(9, NUMBER, Text())
    with pytest.raises(ValueError, match=r"extras\['task'\], which is text and not a float"):
        text_buffer(summed=["task"])


def test_a_text_is_stored_once():
    short, long = (holding([text] * 999, 999).nbytes for text in ["", "x" * 100_000])
    assert 100_000 < long - short < 115_000


@pytest.mark.parametrize("shared", [False, True])
def test_texts_that_no_row_has_do_not_pile_up(shared):
    buffer = text_buffer(50, shared=shared)
    for turn in range(400):
        ids = extend(buffer, [f"{turn} {n} " * 9 for n in range(turn % 70 + 1)])
        buffer.update(ids.repeat(2), extras={"task": [f"{turn}:{n}" for n in range(2 * len(ids))]})
    assert stored(buffer) == len(set(tasks_of(buffer))) == 50
    assert len(ring.pool_bytes(buffer._engine, "texts")[0]) // 4 <= 50 + 2 * 70  # ever touched
    buffer.clear()
    assert buffer.nbytes == 0


def test_many_texts_are_told_apart_and_found_again():
    texts = [str(n) for n in range(150_000)]  # enough for some to share their 32 bits of hash
    extend(buffer := holding(texts, 300_000), texts[::-1])
    assert stored(buffer) == len(texts)
    assert tasks_of(buffer) == texts + texts[::-1]


def test_a_call_whose_texts_have_no_room_changes_nothing(monkeypatch):
    monkeypatch.setattr(layout, "_TEXTS_A_CALL", 0)
    before = contents(buffer := holding(["a", "b"], 2)), buffer.nbytes
    with pytest.raises(MemoryError, match="nothing was added"):
        extend(buffer, list("cde"))
    assert (contents(buffer), buffer.nbytes) == before
    extend(buffer, list("cd"))
    assert tasks_of(buffer) == ["c", "d"]


def test_an_add_that_gives_up_waiting_keeps_no_text():
    buffer = holding(["a"] * 9, limit=RateLimit(1, min_size=1, slack=1, timeout=0.01))
    with pytest.raises(TimeoutError):
        extend(buffer, ["b"])
    assert (stored(buffer), buffer.sample(3).extras["task"].tolist()) == (1, ["a"] * 3)


def test_out_is_filled_and_holds_no_old_text():
    buffer = holding(list("abcd"))
    for draw in [buffer.sample, lambda size, **out: buffer.sample_windows(size, 2, **out)]:
        array = (batch := draw((2, 9))).extras["task"]
        array[...] = None
        assert draw((2, 9), out=batch).extras["task"] is array
        assert (array == np.array(list("abcd"))[batch.ids]).all()
        batch.extras["task"] = array.astype(str)
        with pytest.raises(ValueError, match="contiguous object array"):
            draw((2, 9), out=batch)


def test_padding_is_empty_text():
    buffer = holding(["a"])
    for sample in [buffer.sample_sequences, BasicReplay.sample_sequences.__get__(buffer)]:
        assert sample(1, 3, pad=True).extras["task"].tolist() == [["a", "", ""]]


def test_large_batches_have_their_own_texts_while_a_thread_replaces_them():
    buffer, stop = ReplayBuffer(9, Field(999, "int64"), NUMBER, extras={"task": Text()}), []

    def add(n):
        buffer.add(np.full(999, n), 0, 0, np.full(999, n + 1), False, extras={"task": f"{n}," * 30})

    def write():
        while not stop:
            add(buffer.stats()["added"])

    add(0)
    (writer := threading.Thread(target=write)).start()
    try:
        for _ in range(100):
            batch = buffer.sample(40)
            assert batch.extras["task"].tolist() == [f"{n}," * 30 for n in batch.obs[:, 0]]
    finally:
        stop.append(True)
        writer.join()


def test_an_update_of_text_waits_for_a_save_to_read_its_rows(tmp_path):
    buffer = holding(["a", "b"])
    with held_save(buffer, tmp_path / "saved"):
        buffer.update(extend(buffer, ["c"]), extras={"task": "d"})  # the save has no such row
        updater = started(buffer.update, [0, 1], extras={"task": "e"})
        assert tasks_of(buffer) == ["a", "b", "d"]
    updater.join()
    assert tasks_of(ReplayBuffer.load(tmp_path / "saved")) == ["a", "b"]
    assert tasks_of(buffer) == ["e", "e", "d"]


def test_a_smaller_capacity_keeps_only_its_own_texts(tmp_path):
    holding(texts := [str(n) for n in range(40_000)], 40_000).save(tmp_path / "saved")
    buffer = ReplayBuffer.load(tmp_path / "saved", capacity=3)
    assert (tasks_of(buffer), stored(buffer)) == (texts[-3:], 3)
    assert len(ring.pool_bytes(buffer._engine, "texts")[0]) // 4 <= 4


def add_from_afar(handle):
    with ReplayBuffer.attach(handle) as buffer:
        extend(buffer, [tasks_of(buffer)[0], "far" * 99_999])


@pytest.mark.linux
def test_another_process_finds_the_texts_and_adds_to_them():
    buffer = holding(["near"], shared=True)
    other = multiprocessing.get_context("spawn").Process(
        target=add_from_afar, args=[buffer.handle()]
    )
    other.start()
    other.join()
    assert (tasks_of(buffer), stored(buffer)) == (["near", "near", "far" * 99_999], 2)


def test_a_stored_checkpoint_opens(data, capsys):
    assert tasks_of(ReplayBuffer.load(data / "text_format_2.npz")) == [*TEXTS, TEXTS[2]]
    main(["inspect", str(data / "text_format_2.npz")])
    assert "text" in capsys.readouterr().out.replace("text_format", "")


def test_a_checkpoint_has_each_text_once_and_needs_text(tmp_path):
    holding(["ab", "é", "ab"]).save(path := tmp_path / "saved.npz")
    with np.load(path) as saved:
        assert saved["column_1"].tolist() == [0, 1, 0]
        assert saved["text_sizes"].tolist() == [2, 2]
        assert saved["text_bytes"].tobytes() == "abé".encode()
        assert json.loads(saved["manifest.json"])["needs"] == ["text"]
    scalar_buffer().save(path)
    with zipfile.ZipFile(path) as saved:
        assert "text" not in str([saved.namelist(), saved.read("manifest.json")])
    assert tasks_of(pickle.loads(pickle.dumps(text_buffer()))) == []


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"abcde", b"ab\xffde", "can't decode"),
        (np.uint32([0, 1, 1, 0]).tobytes(), np.uint32([0, 1, 2, 0]).tobytes(), "names a text"),
        (np.uint32([2, 3]).tobytes(), np.uint32([2, 1 << 31]).tobytes(), "text_bytes is too small"),
        (b'"texts": 2', b'"texts": 1', "text_sizes is not"),
    ],
)
def test_a_checkpoint_is_checked_as_it_is_read(tmp_path, old, new, cause):
    holding(["ab", "cde", "cde", "ab"]).save(path := tmp_path / "saved")
    before, _, after = path.read_bytes().rpartition(old)
    path.write_bytes(sealed(before + new + after))
    with pytest.raises(ValueError, match=f"is damaged.*{cause}"):
        ReplayBuffer.load(path)


@pytest.mark.linux
def test_a_directory_keeps_text_and_says_that_it_needs_it(tmp_path, monkeypatch):
    holding(TEXTS, directory=tmp_path).close()
    with ReplayBuffer.open(tmp_path) as buffer:
        extend(buffer, TEXTS)
        assert (tasks_of(buffer), stored(buffer)) == (TEXTS * 2, len(TEXTS))
    monkeypatch.setattr(mapped_file, "DIRECTORY", versions.DIRECTORY._replace(features=frozenset()))
    with pytest.raises(ValueError, match="needs late_index, text"):
        ReplayBuffer.open(tmp_path)


@pytest.mark.linux
@pytest.mark.parametrize("part", ["slot", "size", "chunk"])
def test_a_directory_is_checked_as_it_is_opened(tmp_path, part):
    with holding(["a" * 99, "b"], directory=tmp_path) as buffer:
        words = ring.pool_bytes(buffer._engine, "texts")[1].view(np.uint32)
        rows = ring.records(buffer._engine)[:, buffer._engine.layout.packing.column_offsets[1] :]
        {"slot": rows[0], "size": words[3:], "chunk": words[4:]}[part][0] = 200
        del words, rows
    with pytest.raises(ValueError, match="do not fit together"):
        ReplayBuffer.open(tmp_path)


def test_a_mixture_and_hindsight_give_text():
    goals = {"achieved_goal": NUMBER, "desired_goal": NUMBER}
    members = [ReplayBuffer(9, goals, NUMBER, extras={"task": Text()}) for _ in "ab"]
    for member, task in zip(members, "ab", strict=True):
        member.add_episode(dict.fromkeys(goals, range(3)), [0, 0], [0, 0], extras={"task": task})
    mix = Mixture(members, [1, 1])
    mix.update([2, 3], extras={"task": "c"})
    expected = np.array(list("abcc"))
    relabelled = hindsight(mix, 8, np.subtract, terminated_fn=None)
    for batch in [mix.sample((2, 8)), mix.get([3, 0]), relabelled]:
        assert (batch.extras["task"] == expected[batch.ids]).all()
    with pytest.raises(ValueError, match="fields"):
        Mixture([holding(["a"]), scalar_buffer(extras={"task": NUMBER})], [1, 1])


def test_arrays_of_text_become_text():
    tasks = ["a\0", "b", "b"]
    extras = {"task": tasks, "more": {"robot": "arm", "numpy": np.array(["x", "y", "z"])}}
    buffer = datasets.from_arrays(np.arange(4.0), [0, 0, 0], extras=extras)
    assert buffer.fields["extras"] == {"task": Text(), "more": {"robot": Text(), "numpy": Text()}}
    assert tasks_of(buffer) == tasks
    more = buffer.take([0, 2]).extras["more"]
    assert (more["robot"].tolist(), more["numpy"].tolist()) == (["arm"] * 2, ["x", "z"])
    with pytest.raises(ValueError, match="must be str, got NoneType"):
        datasets.from_arrays(np.arange(3.0), [0, 0], extras={"task": ["a", None]})


def test_clips_keep_their_text(tmp_path):
    long, short = (holding(tasks).sample_windows(1, len(tasks))[0] for tasks in [TEXTS, ["a"]])
    assert long["extras"] == {"task": TEXTS}
    (db := PrefDB(9)).append(long, short, (1.0, 0.0))
    db.save(tmp_path / "prefs.npz")
    batch = PrefDB.load(tmp_path / "prefs.npz").sample(1)
    assert batch.left["extras"]["task"].tolist() == [TEXTS]
    assert batch.right["extras"]["task"].tolist() == [["a"] + [""] * (len(TEXTS) - 1)]
    study = prefs.Study(tmp_path / "study.db")
    assert study.clip(study.add_clips([long])[0])["extras"] == long["extras"]
