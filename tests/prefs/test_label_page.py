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
        if name:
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


def viewport(width, height):
    return {"viewport": {"width": width, "height": height}}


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
    page = visit(
        "someone with a rather long name", **viewport(*size), has_touch=True, is_mobile=True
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
            "UPDATE contents SET frames = substr(frames, 1, length(frames) - 25) WHERE clip = 2"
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
    page.click("#show-agreement")
    page.wait_for_selector("#agreement[open] td:last-child:text('–')")  # noqa: RUF001
    page.keyboard.press("Escape")
    page.goto(server.review)
    page.wait_for_selector("#agreement[open] td:last-child:text('1 of 2')")
    assert "starts from the crowd" in page.inner_text("#agreement")


def is_within(part, width, height):
    box = part.bounding_box()
    return (
        min(box.values()) >= 0
        and box["x"] + box["width"] <= width
        and box["y"] + box["height"] <= height
    )


def test_a_researchers_link_opens_the_table_in_any_tab_and_asks_no_name(server, visit, tmp_path):
    page = visit(None, **viewport(320, 568))
    page.goto(server.review)
    page.wait_for_selector("#agreement[open] >> text=Nobody has voted yet")
    page.screenshot(path=tmp_path / "empty.png")
    page.keyboard.press("Escape")
    page.wait_for_selector("#reviewing")
    page.screenshot(path=tmp_path / "closed.png")
    assert not page.locator("dialog[open]").count()

    server.study.add_queries([["c1", "c2"]], ["right"])
    for worker in ["ann", "a labeller with a rather long name"]:
        server.study.add_vote("c1", "c2", "left", worker)
    server.restart()
    page.goto(server.review)
    assert is_within(page.wait_for_selector("#agreement[open] td:text('0 of 1')"), 320, 568)
    page.screenshot(path=tmp_path / "table.png")
    assert page.locator("#agreement").evaluate("box => box.scrollWidth <= box.clientWidth")
    page.keyboard.press("Escape")
    page.click("text=Start labelling")
    page.keyboard.type("bo")
    page.keyboard.press("Enter")
    on_screen(page)
    assert page.is_hidden("#reviewing")


def test_instructions_lie_above_the_clips_or_else_block_votes(server, visit, tmp_path):
    lines = [f"{n}. Prefer the clip in which the robot stays upright." for n in range(1, 7)]
    server.restart("--instructions", "\n".join(lines))
    page = visit("ann", **viewport(1280, 800))
    on_screen(page)
    page.screenshot(path=tmp_path / "desk.png")
    assert page.locator("h1").evaluate("h1 => h1.scrollHeight <= h1.clientHeight + 1")
    assert not page.locator("dialog[open]").count()

    page.set_viewport_size({"width": 844, "height": 340})
    page.reload()
    for key in ["Enter", "Escape", "Space"]:
        assert lines[-1] in page.wait_for_selector("#whole[open]").inner_text()
        on_screen(page)
        page.screenshot(path=tmp_path / "cover.png")
        page.keyboard.press("ArrowLeft")
        page.keyboard.press(key)
        page.wait_for_selector("#whole", state="hidden")
        page.click("#more")
    page.click("#whole button")
    on_screen(page)
    page.screenshot(path=tmp_path / "cut.png")
    page.keyboard.press("ArrowUp")
    reach(page, "1 of 6")
    assert server.study.votes().label.tolist() == [0.5]


def test_an_undo_leaves_a_vote_whose_pair_another_labeller_has(server, visit, tmp_path):
    server.study = make_study(tmp_path / "small", clips=3)
    server.restart("--votes-per-pair", "1")
    ann = visit("ann")
    first = on_screen(ann)
    ann.keyboard.press("ArrowUp")
    reach(ann, "1 of 3")
    skipped = on_screen(ann)
    ann.keyboard.press("ArrowDown")
    reach(ann, "2 of 3")
    assert sorted(on_screen(visit("bo"))) == sorted(skipped)
    with ann.expect_response(
        lambda reply: '"standing":[]' not in reply.request.post_data and "next" in reply.url
    ):
        ann.keyboard.press("z")
    ann.wait_for_selector("#status:text('Not undone')")
    assert len(server.study.votes().query) == 2
    ann.click("#undo")
    reach(ann, "1 of 3")
    assert (on_screen(ann), ann.inner_text("#status")) == (
        first,
        "Undone. Vote on this pair again.",
    )


def test_a_labeller_meets_one_check_in_ten_pairs(server, visit, tmp_path):
    server.study = make_study(tmp_path / "larger", clips=12)
    server.study.add_queries([["c1", f"c{n}"] for n in range(2, 5)], ["right"] * 3)
    server.restart()
    page = visit("ann")
    for done in range(1, 11):
        choose_the_larger(page)
        reach(page, f"{done} of 66")
    assert np.isin(server.study.votes().query, list(server.study.gold())).sum() == 1


def test_a_vote_or_an_undo_that_arrives_late_changes_nothing(server, visit):
    def press(key, route, progress):
        on_screen(page)
        with page.expect_request(f"**/api/{route}") as sent:
            page.keyboard.press(key)
        reach(page, progress)
        return sent.value

    page = visit("ann")
    requests = [press("ArrowLeft", "vote", "1 of 6"), press("z", "undo", "0 of 6")]
    assert page.request.post(requests[0].url, data=requests[0].post_data_json).ok
    assert not len(server.study.votes().query)
    press("ArrowUp", "vote", "1 of 6")
    for late in requests:
        assert page.request.post(late.url, data=late.post_data_json).ok
    assert server.study.votes().label.tolist() == [0.5]


def test_a_page_outlasts_refusals_and_a_proxys_errors(server, visit):
    def answer(pattern, status, times=1):
        html = {"status": status, "content_type": "text/html", "body": "<html>Sorry</html>"}
        page.route(pattern, lambda route: route.fulfill(**html), times=times)

    server.study = make_study(server.study.path.with_name("one pair"), clips=2)
    server.restart()
    page = visit(None)
    answer("**/sheets/c1?*", 404, times=2)
    page.keyboard.type("ann")
    page.keyboard.press("Enter")
    on_screen(page)
    answer("**/api/vote", 403, times=None)
    page.keyboard.press("ArrowUp")
    page.wait_for_selector("#alert:text('place, with status 403. Trying again')")
    page.unroute("**/api/vote")
    page.wait_for_selector("#waiting")
    with page.expect_response(lambda reply: reply.status == 400):
        page.route("**/api/next", lambda r: r.fulfill(status=400, json={"error": "no"}), times=1)
    server.study.add_queries([["c1", *server.study.add_clips([clip(3)], [frames(3)])]])
    assert sorted(on_screen(page)) == [1, 3]
    assert page.is_hidden("#alert")


@pytest.mark.parametrize("size", [(390, 664), (844, 390)], ids=str)
def test_on_a_phone_no_notice_covers_a_clip_and_the_header_fits(server, visit, size, tmp_path):
    server.study = make_study(tmp_path / "larger", clips=50)
    server.restart()
    page = visit(None, **viewport(*size), has_touch=True, is_mobile=True)
    damaged = []

    def damage_the_first(route):
        damaged[:] = damaged or [route.request.url]
        is_damaged = route.request.url in damaged
        route.fulfill(status=400, json={"error": "damaged"}) if is_damaged else route.continue_()

    page.route("**/sheets/*", damage_the_first)
    page.keyboard.type("someone with a rather long name")
    page.keyboard.press("Enter")
    on_screen(page)
    page.screenshot(path=tmp_path / "damaged.png")
    assert (page.is_hidden("#alert"), "passed over" in page.inner_text("#status")) == (True, True)
    page.route("**/api/vote", lambda route: route.abort())
    page.tap("[data-choice=tie]")
    alert = page.wait_for_selector("#alert").bounding_box()
    page.screenshot(path=tmp_path / "alert.png")
    assert alert["y"] + alert["height"] <= page.locator(".screen").first.bounding_box()["y"]
    boxes = [part.bounding_box() for part in page.locator("#progress, header button").all()]
    edges = [edge for box in boxes for edge in (box["x"], box["x"] + box["width"])]
    assert edges == sorted(edges)
    assert edges[-1] <= size[0]
