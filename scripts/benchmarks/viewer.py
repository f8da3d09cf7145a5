"""The sizes of default pages, and how fast a large one and a live one answer in headless Chromium.

    python -m scripts.benchmarks.viewer [--dictionaries DIR] [--screenshot FILE]

A click is timed from the press to the first frame after its panel is there.
"""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

import attribution
import graphs
from scripts.benchmarks import timing
from scripts.prompts import GPT2, SALLY

NODES, EDGES = 2000, 20_000
SHORT = "The capital of France is"
NURSE = "The nurse told the twins that their aunt, who lives in Lisbon, speaks fluent"
CITIES = ("Paris", "Berlin", "Rome", "Moscow", "Tokyo", "Madrid", "Athens")
FEWER_EDGES = 5000
QUIET = ["--disable-gpu", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
PAINTED = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"
WATCH = f"""() => {{
  window.answer = new Promise(done => addEventListener("pointerdown", async ({{timeStamp}}) => {{
    const panel = document.querySelector(".panel");
    await new Promise(changed => new MutationObserver(changed).observe(panel, {{childList: true}}));
    await {PAINTED};
    done(performance.now() - timeStamp);
  }}, {{once: true, capture: true}}));
}}"""


def opening(page: Page, path: Path) -> float:
    page.goto("about:blank")
    start = time.perf_counter()
    page.goto(path.as_uri())
    page.wait_for_selector("body[data-ready]", state="attached")
    page.evaluate(PAINTED)
    return time.perf_counter() - start


def clicks(page: Page, selector: str, count: int) -> str:
    found, milliseconds = page.locator(selector), []
    for i in range(0, found.count(), max(1, found.count() // count)):
        if box := found.nth(i).bounding_box():
            page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
            page.evaluate(PAINTED)
            page.evaluate(WATCH)
            page.mouse.down()
            page.mouse.up()
            milliseconds.append(page.evaluate("window.answer"))
    return f"{statistics.median(milliseconds):.0f} ms (at most {max(milliseconds):.0f})"


def substitutions(page: Page, tracer: attribution.Tracer, path: Path) -> None:
    """Each is timed from the key press to the changed table, beside one forward pass of the same prompt."""
    graph = tracer.trace(NURSE)
    tracer.with_why(graph, tracer.why(graph)).save(path)
    command = [sys.executable, "-m", "attribution.cli", "view", str(path), "--live", "--no-browser"]
    seconds, passes = [], []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout is not None
        try:
            page.goto(server.stdout.readline().split()[1])
            page.get_by_title(f"Position {graph.tokens.index(' Lisbon')}").first.click()
            for city in CITIES:
                page.get_by_label("Substitute").fill(city)
                start = time.perf_counter()
                page.keyboard.press("Enter")
                page.wait_for_selector(f'.changed:has-text("{city}")')
                seconds.append(time.perf_counter() - start)
                start = time.perf_counter()
                tracer.run(NURSE.replace("Lisbon", city)).tensor("logits")
                passes.append(time.perf_counter() - start)
        finally:
            server.terminate()
    print(
        f"A substitute shows in {statistics.median(seconds):.2f} s (at most {max(seconds):.2f}), "
        f"{timing.ratio(seconds, passes)} times a forward pass"
    )


def print_sizes(graph: graphs.Graph, path: Path) -> None:
    whole, pruned = (
        own.export(path)[0].stat().st_size / 1e6 for own in (graph, graph.prune(max_edges=FEWER_EDGES))
    )
    print(f"{graph} has a page of {whole:.2f} MB, and of {pruned:.2f} MB with {FEWER_EDGES:,} edges")


def main() -> None:
    parser = timing.parser(__doc__)
    parser.add_argument("--screenshot", type=Path, help="save a picture of the default page here")
    options = parser.parse_args()
    if (chromium := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        raise SystemExit("chromium is not on PATH: install it")
    tracer = attribution.Tracer.load(timing.dictionaries(options), device=options.device)
    large = tracer.trace(SALLY, max_nodes=NODES).prune(max_edges=EDGES)
    with tempfile.TemporaryDirectory() as name, sync_playwright() as playwright:
        (default,), (path,) = (
            tracer.trace(SALLY).export(Path(name, "a.html")),
            large.export(Path(name, "b.html")),
        )
        for prompt in (SHORT, SALLY):
            print_sizes(tracer.trace(prompt), Path(name, "sized.html"))
        (empty := Path(name, "empty.html")).write_text("<body data-ready>")
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        page = browser.new_page(viewport={"width": 1366, "height": 768})
        print(f"The default page opens in {opening(page, default):.2f} s")
        if options.screenshot:
            page.screenshot(path=options.screenshot)

        nothing, seconds = ([opening(page, file) for _ in range(options.repeats)] for file in (empty, path))
        print(
            f"{large}\nopens in {statistics.median(seconds):.2f} s, "
            f"{timing.ratio(seconds, nothing)} times an empty page"
        )
        for view in ("the summary", "every node and edge"):
            nodes, heads = (clicks(page, f".picture [data-{kind}]", 20) for kind in ("node", "head"))
            print(f"With {view} drawn, a click on a node takes {nodes}, and on a head {heads}")
            for title in ("Nodes", "Edges"):
                page.get_by_role("slider", name=title).press("End")
            page.evaluate(PAINTED)
        substitutions(page, attribution.Tracer.load(model=GPT2, device=options.device), Path(name, "why.h5"))


if __name__ == "__main__":
    main()
