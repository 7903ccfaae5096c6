"""The labelling page in a real browser, against a real server."""

import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import numpy as np
import pytest

from replaymem.prefs import Study

from ..support.redis_server import free_port
from ..support.studies import clip, frames, make_study

PIXELS = """() => ["left", "right"].map(
    (id) => [...document.getElementById(id).getContext("2d").getImageData(0, 0, 1, 1).data])"""


class Server:
    def __init__(self, study):
        self.study, self.port = study, free_port()
        self.url = f"http://127.0.0.1:{self.port}/"
        self.start()

    def start(self, *flags):
        command = [sys.executable, "-m", "replaymem", "label", self.study.path, *flags, "--port"]
        self.process = subprocess.Popen([*command, str(self.port)], stdout=subprocess.PIPE)
        with self.process.stdout as printed:
            assert self.url in printed.readline().decode()
            self.review = printed.readline().decode().split()[-1]

    def restart(self, *flags):
        self.kill()
        self.start(*flags)

    def kill(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def server(tmp_path):
    server = Server(make_study(tmp_path / "study"))
    yield server
    server.kill()


@pytest.fixture
def visit(extra, program, server):
    """Opens the page as a named labeller. No page may fail, or ask any other server."""
    faults = []

    def open_page(name, **device):
        page = browser.new_page(**device)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda r: r.url.startswith(server.url) or faults.append(r.url))
        page.goto(server.url)
        page.wait_for_selector("#welcome[open]")
        page.keyboard.type(name)
        page.keyboard.press("Enter")
        return page

    path = program("chromium", "chromium-browser", "google-chrome")
    with extra("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path)
        yield open_page
        browser.close()
    assert not faults


def on_screen(page):
    """The numbers of the two clips, read from the pixels."""
    page.wait_for_selector("#pair[data-query]")
    page.wait_for_timeout(300)  # the page ignores a vote that comes sooner
    return [red for red, *_ in page.evaluate(PIXELS)]


def choose_the_larger(page):
    left, right = on_screen(page)
    page.keyboard.press("ArrowLeft" if left > right else "ArrowRight")


def reach(page, progress):
    page.wait_for_selector(f"#progress:text('{progress} labelled')")


def test_no_acknowledged_vote_is_lost_to_a_reload_or_a_kill(server, visit):
    page = visit("ann")
    for done in (1, 2):
        choose_the_larger(page)
        reach(page, f"{done} of 6")
    waiting = on_screen(page)
    page.reload()
    reach(page, "2 of 6")
    assert on_screen(page) == waiting
    choose_the_larger(page)
    reach(page, "3 of 6")

    waiting = on_screen(page)
    server.kill()
    choose_the_larger(page)
    page.wait_for_selector("#alert:text('Your vote is not saved')")
    page.keyboard.press("ArrowUp")
    assert (on_screen(page), len(server.study.votes().query)) == (waiting, 3)
    server.start()
    reach(page, "4 of 6")
    assert page.is_hidden("#alert")

    for done, key in [(5, "ArrowUp"), (6, "ArrowDown")]:
        on_screen(page)
        page.keyboard.press(key)
        reach(page, f"{done} of 6")
    page.wait_for_selector("#waiting")
    np.testing.assert_array_equal(server.study.votes().label, [0, 0, 0, 0, 0.5, np.nan])
    server.study.add_queries([["c1", *server.study.add_clips([clip(5)], [frames(5)])]])
    assert sorted(on_screen(page)) == [1, 5]


def test_undo_a_held_key_and_a_lost_reply(server, visit):
    page = visit("ann")
    first = on_screen(page)
    page.keyboard.down("ArrowUp")
    reach(page, "1 of 6")
    on_screen(page)
    page.keyboard.down("ArrowUp")
    page.keyboard.press("z")
    reach(page, "0 of 6")
    assert on_screen(page) == first

    page.route("**/api/vote", lambda route: (route.fetch(), route.abort()), times=1)
    choose_the_larger(page)
    page.wait_for_selector("#alert")
    reach(page, "1 of 6")
    assert server.study.votes().label.tolist() == [0]


def test_a_failed_save_is_shown(server, visit):
    page = visit("ann")
    on_screen(page)
    away = server.study.path.rename(server.study.path.with_name("away"))
    choose_the_larger(page)
    page.wait_for_selector("#alert:text('Your vote is not saved: cannot use the study')")
    away.rename(server.study.path)
    reach(page, "1 of 6")


def test_clips_loop_in_step_and_can_be_paused(visit):
    page = visit("ann")
    on_screen(page)
    seen = []
    while len(set(seen)) < 6 or seen[-1] == 5:
        (_, left, *_), (_, right, *_) = page.evaluate(PIXELS)
        assert left == right
        seen.append(left)
    page.keyboard.press("Space")
    paused = page.evaluate(PIXELS)[0][1]
    page.wait_for_timeout(250)
    page.keyboard.press(".")
    assert page.evaluate(PIXELS)[0][1] == (paused + 1) % 6
    page.keyboard.press("-")
    assert page.inner_text("#speed").startswith("0.5")
    assert page.locator("#left").bounding_box()["width"] % 12 == 0


def test_two_labellers_agree_and_names_stay_text(visit):
    names = ["<img src=x onerror=alert(1)>", "bo"]
    pages = [visit(name) for name in names]
    for done in range(1, 7):
        for page in pages:
            choose_the_larger(page)
            reach(page, f"{done} of 6")
    pages[0].click("#show-agreement")
    pages[0].wait_for_selector("#agreement[open]")
    rows = [text.split("\t")[:4] for text in pages[0].locator("tbody tr").all_inner_texts()]
    assert rows == [[name, "6", "0", "100%"] for name in names]
    assert not pages[0].locator("img").count()


def test_a_double_press_or_a_held_enter_votes_once(server, visit):
    page = visit("ann")
    on_screen(page)
    page.evaluate(  # in the page, so that the second press comes at once on any machine
        """() => new MutationObserver((_, observer) => {
            if (!document.querySelector("#pair").dataset.query) return;
            observer.disconnect();
            dispatchEvent(new KeyboardEvent("keydown", {key: "ArrowLeft"}));
        }).observe(document.querySelector("#pair"), {attributeFilter: ["data-query"]})"""
    )
    page.keyboard.press("ArrowLeft")
    reach(page, "1 of 6")
    on_screen(page)
    page.focus("[data-choice=tie]")
    for _ in range(3):
        page.keyboard.down("Enter")
        reach(page, "2 of 6")
        on_screen(page)
    assert len(server.study.votes().query) == 2


def test_an_open_tab_cannot_vote_into_another_study(server, visit, tmp_path):
    page = visit("ann")
    on_screen(page)
    server.kill()
    server.study = make_study(tmp_path / "other")
    server.start()
    choose_the_larger(page)
    page.wait_for_selector("#alert:text('reload the page')")
    assert not len(server.study.votes().query)


@pytest.mark.parametrize("change", ["study", "question"])
def test_a_page_stops_when_its_study_is_rebuilt_or_its_question_changes(server, visit, change):
    page = visit("ann")
    on_screen(page)
    page.route("**/api/next", lambda route: route.abort())  # so that its vote finds out first
    if change == "study":
        server.study.path.unlink()
        make_study(server.study.path)
    else:
        server.restart("--instructions", "Which is worse?")
    page.keyboard.press("ArrowLeft")
    page.wait_for_selector("#pair", state="hidden")
    page.wait_for_timeout(500)
    assert page.inner_text("#alert").startswith("Your vote is not saved: another study or question")
    assert not len(server.study.votes().query)


@pytest.mark.parametrize("trouble", [None, "walks away", "restart"])
def test_three_labellers_leave_exactly_two_votes_on_every_pair(server, visit, tmp_path, trouble):
    server.study = make_study(tmp_path / "larger", clips=7)
    server.restart("--votes-per-pair", "2")
    pages = [visit(name) for name in ["ann", "bo", "cy"]]
    if trouble == "walks away":  # with its page open, and with time sped up until that is idle
        on_screen(idle := pages.pop())
        idle.clock.install()
        idle.clock.fast_forward(60_000)
    deadline = time.monotonic() + 240
    while not all(page.is_visible("#outlook:text('New pairs')") for page in pages):
        assert time.monotonic() < deadline
        for page in pages:
            page.keyboard.press("ArrowLeft")
        pages[0].wait_for_timeout(100)
        if trouble == "restart" and len(server.study.votes().query) > 30:
            trouble = server.restart("--votes-per-pair", "2")
    if trouble == "walks away":
        idle.keyboard.press("ArrowLeft")
        idle.wait_for_selector("#waiting")
    assert sorted(server.study.votes().query) == sorted([*range(1, 22)] * 2)


@pytest.mark.parametrize("size", [(390, 664), (360, 560), (844, 340), (667, 320)], ids=str)
def test_a_phone_shows_everything_and_votes_by_touch(server, visit, size, tmp_path):
    for number in range(40):
        server.study.add_vote("c1", "c2", "left", f"a worker with a long name {number}")
    viewport = dict(zip(["width", "height"], size, strict=True))
    page = visit(
        "someone with a rather long name", viewport=viewport, has_touch=True, is_mobile=True
    )
    left, right = on_screen(page)
    page.screenshot(path=tmp_path / "page.png")
    boxes = []
    for part in page.locator("header button, footer button, h1, .screen").all():
        box = part.bounding_box()
        corner = np.array([box["x"], box["y"]])
        boxes.append((corner, np.add(corner, [box["width"], box["height"]])))
        assert (corner >= 0).all() and (boxes[-1][1] <= size).all()  # noqa: PT018
        assert not any(
            (corner < end).all() and (start < boxes[-1][1]).all() for start, end in boxes[:-1]
        )
    assert all(b.bounding_box()["height"] >= 44 for b in page.locator("[data-choice]").all())
    for button in page.locator("footer button, #show-agreement").all():
        assert button.evaluate("button => button.scrollWidth <= button.clientWidth")
    assert page.locator("#left").bounding_box()["width"] >= 185
    assert page.inner_text("[data-choice=left]").startswith("Top" if size[0] < size[1] else "Left")
    page.tap(f"[data-choice={'left' if left > right else 'right'}]")
    reach(page, "1 of 6")
    assert server.study.votes().label[-1] == 0

    page.tap("#show-agreement")
    first = page.wait_for_selector("#agreement[open] td").bounding_box()
    page.screenshot(path=tmp_path / "table.png")
    assert first["width"] > 100
    assert 0 < first["y"] < size[1] - first["height"]


def test_pairs_that_cannot_be_shown_are_passed_over_and_counted(server, visit):
    server.study.add_queries([["c1", *server.study.add_clips([clip(5)])]])
    with closing(sqlite3.connect(server.study.path)) as db, db:
        db.execute(
            "UPDATE contents SET frames = substr(frames, 1, length(frames) - 9) WHERE clip = 2"
        )
    page = visit("ann")
    for done in range(1, 4):
        assert 2 not in on_screen(page)
        assert "Others have" not in page.inner_text("#status")
        page.keyboard.press("ArrowUp")
        page.wait_for_selector(f"#progress:text('{done} of')")
    page.wait_for_selector("#unshown:text('4 pairs cannot be shown')")


def test_a_large_clip_plays_and_a_shorter_one_is_marked_as_ended(server, visit, tmp_path):
    server.study = Study(tmp_path / "large")
    shown = [np.full((steps, 480, 480, 3), red, np.uint8) for steps, red in [(30, 200), (2, 50)]]
    server.study.add_queries([server.study.add_clips([clip(1), clip(2)], shown)])
    server.restart()
    page = visit("ann")
    reds = on_screen(page)
    assert sorted(reds) == pytest.approx([50, 200], abs=2)
    ended = page.wait_for_selector(".ended canvas").get_attribute("id")
    assert ended == ["left", "right"][np.argmin(reds)]


def test_the_researcher_alone_sees_the_scores_on_checks(server, visit):
    server.study.add_queries([["c1", "c4"], ["c3", "c2"]], answers=["right", "right"])
    page = visit("ann")
    for done in range(1, 7):
        choose_the_larger(page)
        reach(page, f"{done} of 6")
    for link, last in [(server.url, "–"), (server.review, "1 of 2")]:  # noqa: RUF001
        page.goto(link)
        page.click("#show-agreement")
        page.wait_for_selector("#agreement[open]")
        assert page.locator("td").last.inner_text() == last
        page.keyboard.press("Escape")


def test_long_instructions_are_shown_whole_on_a_phone(server, visit):
    server.restart("--instructions", "Prefer the clip in which the robot stays upright. " * 6)
    page = visit("ann", viewport={"width": 844, "height": 340}, has_touch=True)
    assert page.locator("h1.whole").evaluate("h1 => h1.scrollHeight <= h1.clientHeight")
    page.tap("h1")
    on_screen(page)
    page.tap("[data-choice=tie]")
    reach(page, "1 of 6")
