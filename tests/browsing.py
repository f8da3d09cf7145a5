"""A real Chromium. A test with `page` also fails on a console error or a request to anywhere else."""

import re
import shutil
import zlib
from base64 import b64decode

import pytest
import tiny
from playwright.sync_api import sync_playwright

import graphs

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
QUIET = ["--disable-gpu", "--disable-background-networking", "--disable-component-update", "--disable-sync"]

needs_chromium = pytest.mark.skipif(
    CHROMIUM is None, reason="chromium is not on PATH, so the viewer is not tested"
)


@pytest.fixture(scope="module")
def window():
    """A window costs five times what a tab does. Tests share no edits, which are kept by a file's path."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)
        context = browser.new_context(viewport={"width": 1366, "height": 768})
        context.new_page()  # which keeps it open
        yield context


def is_problem(message):
    """The page goes on asking for the file's state after a test has stopped its server."""
    return message.type == "error" and not message.location["url"].endswith("/api/graphs/0")


@pytest.fixture
def page(window):
    page, problems, opened = window.new_page(), [], set()
    page.on("console", lambda message: is_problem(message) and problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.accept()))
    page.on(
        "request", lambda sent: sent.url.startswith(("data:", "blob:", *opened)) or problems.append(sent.url)
    )

    def show(url):
        opened.add(url.partition("?")[0].removesuffix("new"))
        page.goto(url)
        page.wait_for_selector("body[data-ready]")

    page.show, page.problems = show, problems
    page.may_be_refused = False
    yield page
    for tab in window.pages[1:]:
        tab.close()
    assert [
        text for text in problems if not (page.may_be_refused and "Failed to load resource" in text)
    ] == []


@pytest.fixture(scope="session")
def traced_file(setups, tmp_path_factory):
    file = tmp_path_factory.mktemp("traced") / "g.h5"
    setups("gpt2").tracer.trace(tiny.PROMPT, target=5, max_nodes=120).save(file)
    return file


@pytest.fixture
def path(traced_file, tmp_path):
    return shutil.copy(traced_file, tmp_path / "g.h5")


def exported(path):
    return graphs.load(path).export(path.with_suffix(".html"))[0].as_uri()


def bundle_of(html):
    """The JSON text of a page's graph and scripts, which the page holds compressed."""
    return zlib.decompress(b64decode(re.search(r'id="bundle">(.*?)<', html)[1])).decode()


def node(page, name):
    return page.locator(f'.picture [data-node="{name}"]')


def drawn(page):
    return page.locator(".picture [data-node]").evaluate_all("all => all.map(node => node.dataset.node)")


def numbers(page, selector):
    return page.locator(f"{selector} [data-value]").evaluate_all(
        "all => all.map(cell => +cell.dataset.value)"
    )


def settled(page, tab):
    page.wait_for_selector(f'.panel[data-tab="{tab}"]:not([aria-busy])')


def downloaded(page, title):
    with page.expect_download() as download:
        page.get_by_role("button", name=title).click()
    return download.value.path()


def overlap(first, second):
    return all(
        min(first[end], second[end]) - max(first[start], second[start]) > 0.5
        for start, end in (("left", "right"), ("top", "bottom"))
    )
