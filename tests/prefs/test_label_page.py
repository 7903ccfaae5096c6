"""The labelling page in a real browser, against a real server."""

import subprocess
import sys

import numpy as np
import pytest

from ..support.redis_server import free_port
from ..support.studies import clip, frames, make_study

PIXELS = """() => ["left", "right"].map(
    (id) => [...document.getElementById(id).getContext("2d").getImageData(0, 0, 1, 1).data])"""


class Server:
    def __init__(self, study):
        self.study, self.port = study, free_port()
        self.url = f"http://127.0.0.1:{self.port}/"
        self.start()

    def start(self):
        command = [sys.executable, "-m", "replaymem", "label", self.study.path, "--port"]
        self.process = subprocess.Popen([*command, str(self.port)], stdout=subprocess.PIPE)
        with self.process.stdout as printed:
            assert self.url in printed.readline().decode()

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

    def open_page(name):
        page = browser.new_page()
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
