import collections
import re
import socket
import sqlite3
from contextlib import closing
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from replaymem.prefs import Study
from replaymem.prefs.labelling import leases, serve
from replaymem.prefs.labelling.app import create_app
from replaymem.prefs.labelling.desk import Desk
from replaymem.prefs.labelling.server import choose_token
from replaymem.prefs.study import pictures

from ..support.studies import clip, frames, make_study

TOKEN = "a-token-of-some-length"
VOTE = {"worker": "ann", "left": "c2", "right": "c1", "choice": "left"}


@pytest.fixture
def study(tmp_path):
    return make_study(tmp_path / "study")


def client_of(study, token=None, votes_per_pair=None):
    return create_app(study, Desk(study, votes_per_pair), token, {}).test_client()


def test_a_repeat_counts_once_and_so_does_its_undo(study):
    client = client_of(study)
    replies = [client.post("/api/vote", json=VOTE | {"choice": c}) for c in ["left", "left", "tie"]]
    assert [reply.json["kept"] for reply in replies] == [True, True, False]
    client.post("/api/vote", json=VOTE | {"left": "c3"})
    for _ in range(2):
        assert client.post("/api/undo", json={"worker": "ann", "query": 2}).json["query"] == 2
    votes = study.votes()
    assert (votes.label.tolist(), votes.swapped.tolist()) == ([0], [True])


def test_labellers_share_the_work_and_sides_are_mixed(tmp_path):
    study = make_study(tmp_path / "study", clips=10)
    study.simulate()
    client, busy = client_of(study, votes_per_pair=2), True
    while busy:
        busy = False
        for worker in ["ann", "bo", "cy"]:
            for pair in client.post("/api/next", json={"worker": worker}).json["pairs"][:1]:
                sides = {side: pair[side]["id"] for side in ["left", "right"]}
                busy = client.post("/api/vote", json=VOTE | sides | {"worker": worker}).json["kept"]
    votes = study.votes()
    assert sorted(votes.query[~votes.simulated]) == sorted([*range(1, 46)] * 2)
    assert 25 < votes.swapped.sum() < 65


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "example.test"},
        {"Host": "localhost.example.test"},
        {"Origin": "http://example.test"},
        {"Origin": "http://localhost:9"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
    ids=str,
)
def test_other_hosts_and_origins_are_refused(study, headers):
    client = client_of(study)
    assert client.post("/api/vote", json=VOTE, headers=headers).status_code == 403
    assert client.get("/sheets/c1", headers=headers).status_code == 403
    assert not len(study.votes().query)


def test_beyond_loopback_everything_needs_the_token(study):
    assert choose_token("::1", None) is choose_token("localhost", None) is None
    assert all(len(choose_token(host, None)) >= 32 for host in ["0.0.0.0", "", "box.test"])
    client, base = client_of(study, TOKEN), {"base_url": "http://box.test:8765"}
    for path in ["/", "/static/page.js", "/api/workers", "/?token=é"]:
        assert client.get(path, **base).status_code == 403
    assert client.get(f"/?token={TOKEN}", **base).status_code == 302
    assert client.post("/api/vote", json=VOTE, **base).status_code == 200


@pytest.mark.parametrize(
    "change", [{"worker": 3}, {"worker": "\ud800"}, {"left": "c9"}, {"choice": []}], ids=ascii
)
def test_a_bad_vote_is_explained(study, change):
    reply = client_of(study).post("/api/vote", json=VOTE | change)
    assert (reply.status_code, list(reply.json)) == (400, ["error"])


def test_a_study_with_nothing_to_show_is_refused(tmp_path):
    study = Study(tmp_path / "study")
    study.add_clips([clip(1)])
    with pytest.raises(ValueError, match="pass frames="):
        serve(study, port=0)


def test_a_name_in_another_case_is_the_same_worker(study):
    client = client_of(study)
    client.post("/api/vote", json=VOTE)
    assert client.post("/api/next", json={"worker": "ANN"}).json["done"] == 1


def offered(client, worker, **more):
    return client.post("/api/next", json={"worker": worker, **more}).json


def vote_on(client, worker, pair, choice="left"):
    sides = {side: pair[side]["id"] for side in ["left", "right"]}
    return client.post("/api/vote", json=sides | {"worker": worker, "choice": choice}).json


def test_a_pair_on_screen_is_kept_for_its_page_until_that_is_idle(tmp_path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(leases, "time", SimpleNamespace(monotonic=lambda: now[0]))
    client = client_of(make_study(tmp_path / "study", clips=3), votes_per_pair=1)
    first, *loaded = offered(client, "ann")["pairs"]
    taken = [offered(client, worker)["pairs"] for worker in ["bo", "cy", "di"]]
    held = [pair["query"] for pair in [first, *loaded]]
    assert sorted(pair["query"] for pairs in taken for pair in pairs) == sorted(held[1:])
    assert offered(client, "ann", held=held)["dropped"] == held[1:]
    now[0] += leases.SECONDS
    assert first["query"] in [pair["query"] for pair in offered(client, "di")["pairs"]]
    assert vote_on(client, "di", first) == {"kept": True}
    assert vote_on(client, "ann", first) == {"kept": False, "full": True}


def test_nothing_that_a_labeller_gets_depends_on_the_known_answers(tmp_path):
    path, transcripts = tmp_path / "study", []
    original = Study(path)
    names = [f"{quality} {n}" for n, quality in enumerate(["bad", "good"] * 3)]
    ids = original.add_clips(map(clip, range(6)), map(frames, range(6)), names)
    original.add_queries(ids[np.transpose(np.triu_indices(6, 1))])
    before = path.read_bytes()
    for answers in [[1, 0, 1], [0, 0.5, 0]]:
        path.write_bytes(before)
        (study := Study(path)).add_queries(ids.reshape(3, 2), answers)
        client, said = client_of(study, votes_per_pair=2), []
        for worker in ["ann", "bo", "cy"]:
            while (offer := offered(client, worker))["pairs"]:
                said += offer, vote_on(client, worker, offer["pairs"][0])
                said += client.get("/api/workers").json, client.get("/api/settings").json
        transcripts.append(str(said))
        counts = collections.Counter(study.votes().query.tolist())
        assert counts == {query: 2 + (query in study.gold()) for query in range(1, 16)}
    assert transcripts[0] == transcripts[1]
    assert not re.search("good|bad|check|gold", transcripts[0])
    assert client.get("/api/workers", headers={"Review": "a guess"}).status_code == 403


def test_one_pair_at_a_random_place_in_every_ten_is_a_check(tmp_path):
    study = make_study(tmp_path / "study", clips=20)
    study.add_queries([["c1", f"c{n}"] for n in range(2, 8)], [0] * 6)
    client, checks, places = client_of(study), study.gold(), set()
    for worker in "abcde":
        held, met = [], []
        for turn in range(20):
            held += offered(client, worker, held=[pair["query"] for pair in held])["pairs"]
            met.append(held[0]["query"] in checks)
            vote_on(client, worker, held.pop(0))
            held = [] if turn % 7 == 6 else held  # a reload
        assert (sum(met[:10]), sum(met[10:])) == (1, 1)
        places.update(np.flatnonzero(met) % 10)
    assert len(places) > 1


def undo(client, worker, pair):
    body = {"worker": worker, "query": pair["query"], "turn": pair["turn"]}
    return client.post("/api/undo", json=body).json


@pytest.mark.parametrize("cause", ["answered", "fewer votes wanted", "damaged"])
def test_a_vote_that_could_not_be_cast_again_is_not_undone(tmp_path, cause):
    client = client_of(study := make_study(tmp_path / "study", clips=2), votes_per_pair=2)
    (pair,) = offered(client, "ann")["pairs"]
    vote_on(client, "ann", pair, "skip" if cause == "answered" else "left")
    vote_on(client, "bo", pair)
    if cause == "answered":
        vote_on(client, "cy", pair)
    elif cause == "damaged":
        with closing(sqlite3.connect(study.path)) as db, db:
            db.execute("UPDATE contents SET frames = substr(frames, 1, 40)")
    else:
        client = client_of(study, votes_per_pair=1)
    assert undo(client, "ann", pair) == {"stands": True}
    assert "ann" in study.votes().worker


def test_the_place_that_an_undo_frees_is_kept_for_its_labeller(tmp_path):
    client = client_of(make_study(tmp_path / "study", clips=2), votes_per_pair=1)
    (pair,) = offered(client, "ann")["pairs"]
    vote_on(client, "ann", pair)
    undo(client, "ann", pair)
    assert vote_on(client, "bo", pair) == {"kept": False, "full": True}
    assert vote_on(client, "ann", pair, "tie") == {"kept": True}


def test_a_clip_is_encoded_once_and_anew_for_another_study(study, monkeypatch):
    monkeypatch.setattr(pictures, "sheet", counted := mock.Mock(wraps=pictures.sheet))
    client = client_of(study)
    old = {client.get("/sheets/c1").data for _ in range(3)}
    assert counted.call_count == 1
    study.path.unlink()
    Study(study.path).add_clips([clip(1)], [frames(9)])
    assert client.get("/sheets/c1").data not in old


@pytest.mark.parametrize("axis", [1, -1])
@pytest.mark.parametrize("depth", [3, 4, 6])
def test_a_stack_of_grey_frames_is_shown_grey_and_colour_stays_colour(depth, axis):
    grey = np.random.default_rng(0).integers(255, size=(12, 16, 16), dtype=np.uint8)
    stacks = np.stack([grey[n : n + 5] for n in range(depth)], axis)
    np.testing.assert_array_equal(pictures.observed_frames(stacks), grey[depth - 1 :][:5])
    np.testing.assert_array_equal(pictures.observed_frames(np.flip(stacks, axis)), grey[:5])
    colour = np.moveaxis(grey.reshape(2, 6, 16, 16), 1, axis)
    assert pictures.observed_frames(colour).shape == (2, 16, 16, 3)


def test_whoever_adds_pairs_without_frames_is_told(study, caplog):
    study.add_queries([["c1", *study.add_clips([clip(5)])]])
    assert "1 of these pairs, such as c1 and c5, cannot be shown" in caplog.text
    assert offered(client_of(study), "ann")["unshown"] == 1
    assert "1 pairs of" in caplog.text


def test_a_link_without_its_token_and_a_port_in_use_are_explained(study):
    reply = client_of(study, TOKEN).get(
        "/", headers={"Accept": "text/html,application/xml;q=0.9,application/signed-exchange;v=b3"}
    )
    assert (reply.mimetype, "needs the link with its token" in reply.text) == ("text/html", True)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(OSError, match="--port"):
        serve(study, port=taken.getsockname()[1])


def test_clips_that_got_the_same_ids_in_another_copy_of_the_study_are_told_apart(tmp_path):
    def fill(first):
        path.write_bytes(template)
        study.add_queries([study.add_clips([clip(1), clip(2)], [frames(first), frames(first + 1)])])
        return client.get("/sheets/c1").data

    study = Study(path := tmp_path / "study")
    client, template = client_of(study), path.read_bytes()
    old, (pair,) = fill(10), offered(client, "ann")["pairs"]
    assert fill(200) != old
    sides = {side: pair[side]["id"] for side in ["left", "right"]}
    vote = VOTE | sides | {"stamps": [pair[side]["stamp"] for side in sides]}
    assert client.post("/api/vote", json=vote).status_code == 409
