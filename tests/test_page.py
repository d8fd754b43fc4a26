"""The page, in a real browser."""

import csv
import json
import os
import re
import shutil

import pytest
from helpers import close, prose, random_lm
from playwright.sync_api import expect, sync_playwright
from serving import serving

import permlm
from permlm.server.guard import Access

HOSTILE = "<img src=x onerror=alert(1)> </script><b>=1+1"
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not (CHROMIUM or os.environ.get("CI")), reason="chromium is not installed")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def lm(run):
    return permlm.load(run)


@pytest.fixture(scope="module")
def server(lm, run, tmp_path_factory):
    rows = [{"text": line, "label": str(number % 2)} for number, line in enumerate(prose(3).split(". "))]
    classifier = permlm.finetune(run, rows, "classify", tmp_path_factory.mktemp("page") / "model", epochs=1)
    with serving({"toy": lm, "classifier": classifier}) as client:
        yield client


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-background-networking"])


@pytest.fixture
def page(browser):
    """Any error of the script, breach of the content security policy or request to another host fails the test."""
    faults = []
    with browser.new_context(locale="en-US") as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        page.on("request", lambda x: re.match("(blob:)?http://127.0.0.1:|file:|data:", x.url) or faults.append(x.url))
        yield page
    assert not faults


def typed(page, text):
    """Type into the view's box, and wait for the answer to that text."""
    with page.expect_response(lambda x: json.dumps(text, ensure_ascii=False) in (x.request.post_data or "")):
        page.locator("textarea").fill(text)
    settled(page)


def settled(page):
    expect(page.locator(".status[data-state=waiting], .stale")).to_have_count(0)


def order_of(page):
    return [int(number) for number in page.locator("#order small").all_inner_texts()]


def mask_of(page, name):
    cells = "rows => rows.map(row => [...row.querySelectorAll('td')].map(cell => Number(cell.matches('.on'))))"
    return page.locator(f"#{name} [data-at]").evaluate_all(cells)


def test_dragged_and_keyed_orders_have_the_librarys_masks_and_guesses(page, server, lm):
    page.goto(server.url)
    typed(page, text := "The cat drinks milk.")
    page.get_by_role("button", name="Left to right").click()
    page.locator("#cut").fill("2")
    chips = page.locator("#order .chip")
    chips.nth(0).drag_to(chips.nth(3), target_position={"x": chips.nth(3).bounding_box()["width"] - 4, "y": 10})
    chips.nth(4).press("ArrowLeft")
    settled(page)
    assert order_of(page) == [2, 3, 4, 5, 1]
    [expected] = permlm.explain(text, lm, order=order_of(page), cut=2).as_json()
    assert (mask_of(page, "content"), mask_of(page, "query")) == (expected["content_mask"], expected["query_mask"])
    assert mask_of(page, "shuffled-query")[2:] == [[1, 1, 0, 0, 0], [1, 1, 1, 0, 0], [1, 1, 1, 1, 0]]
    assert page.locator(".factor").all_inner_texts()[0] == "p(milk | cat drinks)"
    best = [own["best"][0]["token"] for own in expected["predictions"]]
    assert [x.split()[0] for x in page.locator("#guesses .guess:nth-child(2)").all_inner_texts()] == best
    page.locator(".word", has_text="milk").hover()
    assert page.locator(".word.seen").all_inner_texts() == ["cat", "drinks"]
    page.get_by_label("Head").select_option("2")
    expect(page.get_by_role("heading", name=re.compile("head 2"))).to_be_visible()
    weights = [float(x) for x in page.locator("#weights [data-at]").last.locator(".number").all_inner_texts()]
    close(sum(weights), 1, 0.03)
    page.reload()
    settled(page)
    assert page.locator("textarea").input_value() == text and order_of(page) == [2, 3, 4, 5, 1]


def test_a_selection_is_hidden_filled_and_replayed(page, server):
    page.goto(f"{server.url}/#fill")
    page.locator("textarea").fill("The cat drinks milk.")
    page.locator("textarea").evaluate("box => box.setSelectionRange(4, 15)")
    page.get_by_role("button", name="Hide the selection").click()
    assert page.locator("textarea").input_value() == "The <mask:?> milk."
    page.get_by_label("Order").select_option("right")
    settled(page)
    assert page.locator("#fillings .text").first.inner_text() == "The cat drinks milk."
    page.get_by_label("Step").fill("1")
    assert page.locator("#replay").inner_text().split() == ["The", "?2", "drinks1", "milk."]
    page.get_by_role("button", name="Replay").click()
    expect(page.locator("#replay .filled")).to_have_count(2)


def test_findings_are_accepted_rejected_protected_undone_and_saved_byte_for_byte(page, server, tmp_path):
    text = "\ufeff😀 The cat drinks mikl.\r\n\r\n`mikl`\r\n\r\nThe owl hnuts mice.\r\n"
    (path := tmp_path / "notes.md").write_bytes(text.encode())
    page.goto(f"{server.url}/#proofread")
    page.get_by_label("Open").set_input_files(path)
    expect(page.locator("#document mark")).to_have_text(["mikl", "hnuts"])
    page.get_by_role("button", name="Accept: milk").click()
    page.get_by_role("button", name="Reject").click()
    expect(page.locator(".finding")).to_have_count(0)
    with page.expect_download() as saved:
        page.get_by_role("button", name="Save").click()
    assert saved.value.suggested_filename == "notes.md"
    assert saved.value.path().read_bytes() == text.replace("mikl.", "milk.").encode()
    for _ in range(2):
        page.get_by_role("button", name="Undo").click()
    expect(page.locator("#document mark")).to_have_text(["mikl", "hnuts"])
    page.get_by_role("button", name="Protect").last.click()
    page.reload()
    settled(page)
    expect(page.locator("#document mark")).to_have_text(["mikl"])
    path.write_bytes("café".encode("latin-1"))
    page.get_by_label("Open").set_input_files(path)
    expect(page.locator(".status")).to_contain_text("notes.md is not text in UTF-8")


def test_surprisal_is_the_librarys_and_a_users_text_stays_text(page, server, lm):
    page.goto(f"{server.url}/#surprisal")
    typed(page, HOSTILE + " =cat")
    assert page.locator("#readings .text").all_inner_texts() == [HOSTILE + " =cat"] * 2
    with page.expect_download() as saved:
        page.get_by_role("button", name="Download").click()
    rows = list(csv.DictReader(saved.value.path().open(encoding="utf-8-sig")))
    words = [word for x in ("forward", "backward") for word in lm.score(HOSTILE + " =cat", x, per_word=True).words]
    close([float(row["surprisal"]) for row in rows], [word.surprisal for word in words], 1e-3)
    assert rows[-1]["word"] == "'=cat"
    for view in ("orders", "fill", "proofread", "predict"):
        page.goto(f"{server.url}/#{view}")
        typed(page, f"{HOSTILE[:30]} <mask>")
        assert page.locator("main img").count() == 0
    assert "label" in page.locator("#prediction").inner_text()


def test_a_late_reply_is_dropped_and_waiting_and_errors_are_shown(page, server):
    page.goto(f"{server.url}/#fill")
    settled(page)
    held = []
    page.route("**/api/fill", lambda route: held.append((route, route.fetch())), times=1)
    with page.expect_request("**/api/fill"):
        page.locator("textarea").fill("The cat <mask> milk.")
    expect(page.locator(".status")).to_have_text("Working…")
    typed(page, "The owl <mask> mice.")
    held[0][0].fulfill(response=held[0][1])
    page.wait_for_timeout(200)
    assert page.locator("#fillings .text").first.inner_text() == "The owl hunts mice."
    page.locator("textarea").fill("The <mask:x>")
    expect(page.locator(".status")).to_contain_text("malformed gap")
    page.route("**/api/fill", lambda route: route.abort())
    page.locator("textarea").fill("The <mask>")
    expect(page.locator(".status")).to_contain_text("The server does not answer")


def test_every_view_fits_a_phone_in_chinese_and_in_the_dark(page, server):
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(server.url)
    page.get_by_role("button", name="Dark").press("Enter")
    page.get_by_role("button", name="中文").press("Enter")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(18, 21, 28)"
    for name in ("顺序", "填空", "校对", "惊异度", "预测"):
        page.get_by_role("link", name=name).press("Enter")
        expect(page.locator("nav [aria-current=page]")).to_have_text(name)
        expect(page.locator(".status[data-state=done]")).to_be_attached()
        assert page.locator("textarea").input_value() and page.evaluate("document.documentElement.scrollWidth") <= 360


def test_the_page_asks_for_the_key_of_a_server_that_has_one(page):
    with serving({"toy": random_lm()}, Access(key="secret")) as server:
        page.goto(server.url)
        page.get_by_label("API key").fill("secret")
        page.get_by_label("API key").press("Enter")
        expect(page.get_by_role("link", name="Fill")).to_be_visible()
        page.close()


@pytest.mark.parametrize("text", ["北京欢迎你", "a </script><b> <!-- b c"])
def test_explain_writes_the_orders_view_as_one_file(page, cli, tmp_path, text):
    assert cli("explain", text, "--order", "4,2,5,3,1", "--out", tmp_path / "page.html")[0] == 0
    page.goto((tmp_path / "page.html").as_uri())
    page.locator("#order .chip").first.press("ArrowRight")
    [expected] = permlm.explain(text, order=[2, 4, 5, 3, 1]).as_json()
    assert page.locator(".word").all_inner_texts() == expected["tokens"]
    assert mask_of(page, "query") == expected["query_mask"]


def test_that_file_holds_a_models_guesses_for_its_own_order_only(page, lm, tmp_path):
    permlm.explain("The cat drinks milk.", lm, order=[1, 2, 3, 5, 4], cut=4, out=tmp_path / "page.html")
    page.goto((tmp_path / "page.html").as_uri())
    expect(page.locator("#guesses .guess").first).to_contain_text("milk")
    page.locator("#cut").fill("3")
    expect(page.locator("#guesses")).to_have_count(0)
