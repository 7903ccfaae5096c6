import pytest

from replaymem.prefs import Study
from replaymem.prefs.labelling import serve
from replaymem.prefs.labelling.app import create_app
from replaymem.prefs.labelling.desk import Desk
from replaymem.prefs.labelling.server import choose_token

from ..support.studies import clip, make_study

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
    assert client.get("/clips/c1.png", headers=headers).status_code == 403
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
