"""Every picture on a page saves as a figure for a paper's column, and most are the commands' own."""

import re
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import pytest
from browsing import downloaded, drawn, exported, needs_chromium, overlap, settled
from patching import rows
from playwright.sync_api import expect
from serving import serving

import graphs
from graphs.graph import data_of
from graphs.plots.links import OUTPUT, mean_links, ranked_links

pytestmark = [needs_chromium, pytest.mark.filterwarnings("ignore::graphs.schema.tasks.TaskWarning")]

LONG_LABEL = "a label that is far too long for any one node, and that ends in these very words"
# The picture's box, and each text with its size in points and its box.
TEXTS = """() => [document.documentElement.getBoundingClientRect().toJSON(),
  [...document.querySelectorAll("text")].filter((text) => text.textContent.trim()).map((text) => {
    const { a, b } = text.getScreenCTM();
    const points = 0.75 * Number.parseFloat(getComputedStyle(text).fontSize) * Math.hypot(a, b);
    const { left, right, top, bottom } = text.getBoundingClientRect();
    const ink = { left: left + 1, right: right - 1, top: top + 1, bottom: bottom - 1 };
    return { text: text.textContent, points, ...ink };
  })]"""


def saved(page, title):
    """The words of the figure that a button saves, once that has been opened alone and found fit to print."""
    file = downloaded(page, title)
    alone = page.context.new_page()
    alone.goto(file.rename(file.with_suffix(".svg")).as_uri())
    whole, texts = alone.evaluate(TEXTS)
    alone.close()
    assert whole["width"] * 0.75 == pytest.approx(234, abs=0.1)
    assert min(text["points"] for text in texts) > 6.99
    for text in texts:
        assert min(text["left"], text["top"]) > -1, text
        assert text["right"] < whole["right"] + 1 and text["bottom"] < whole["bottom"] + 1, text
    assert [(a["text"], b["text"]) for a, b in combinations(texts, 2) if overlap(a, b)] == []
    return " ".join(text["text"] for text in texts)


@pytest.mark.parametrize("has_more", [False, True])
def test_a_graph_keeps_every_node_and_its_whole_label(page, path, has_more):
    graph = graphs.load(path)
    graph.annotate(labels={graph.outputs[0].name: LONG_LABEL}).save(path)
    page.show(exported(path))
    if has_more:
        before = len(drawn(page))
        page.get_by_role("slider", name="Nodes").fill("180")
        page.wait_for_function(
            "n => document.querySelectorAll('.picture [data-node]').length > n", arg=before
        )
    assert LONG_LABEL in saved(page, "Save SVG")
    file = downloaded(page, "Save SVG").read_text("utf-8")
    assert re.findall(r'data-node="(.*?)"', file) == drawn(page)


def test_a_term_matrix_fits_with_any_number_of_columns(page, path):
    graph = graphs.load(path)
    story = max(graph.explain().heads, key=lambda story: story.head)
    matrix = graph.qk(story.head, story.query, story.key)
    names = [matrix.queries[abs(matrix.values).sum(1).argmax()].name]
    graph.annotate(labels=dict.fromkeys(names, LONG_LABEL)).save(path)
    page.show(exported(path))
    page.locator(f'.picture [data-head="{story.head},{story.query},{story.key}"]').click()
    for is_larger in (False, True):
        if is_larger:
            page.get_by_role("button", name="more rows and columns").click()
        settled(page, "qk")
        page.locator(".panel").evaluate("panel => panel.scrollTo(0, panel.scrollHeight)")
        assert LONG_LABEL in saved(page, "Save the matrix")
        cells = page.locator("[data-term]").evaluate_all("all => all.map(cell => +cell.dataset.term)")
        assert sum(cells) == pytest.approx(matrix.score, abs=1e-4)


def test_a_sweep_is_the_commands_figure(page, qktrace, tmp_path):
    qktrace("prune g.h5 --max-nodes 40 --out g.h5")
    qktrace("steer g.h5 --node 1.1 --controls 2 --plot sweep.svg --out g.h5")
    page.show(exported(tmp_path / "g.h5"))
    page.keyboard.press("5")
    assert "random control" in saved(page, "Save the sweep")
    assert downloaded(page, "Save the sweep").read_bytes() == Path("sweep.svg").read_bytes()


@pytest.fixture(scope="module")
def task(setups):
    return setups("gpt2").tracer.task(rows(4), leading=2, sizes=[2], edges=True, refine=False, keep="0.1")


def test_a_tasks_pictures_are_the_commands_figures(page, qktrace, task, tmp_path):
    task.save("t.h5")
    qktrace("patch t.h5 --each stream --out t.h5")
    qktrace("patch t.h5 --each heads --plot heads.svg --out t.h5")
    qktrace("edges t.h5 --top 10 --plot circuit.svg")
    page.show(exported(tmp_path / "t.h5"))
    for unit in ("edges", "heads", "features"):
        assert f"{unit} kept" in saved(page, f"Save the curve-of-{unit}")
    for i, words in enumerate(["Mean effect", "Patching the stream", "Patching each head"]):
        page.get_by_label("Map", exact=True).select_option(index=i)
        assert words in saved(page, "Save the map")
    assert downloaded(page, "Save the map").read_bytes() == Path("heads.svg").read_bytes()
    for i, words in enumerate(["The first", "the mean graph", ":f"]):
        page.get_by_label("Circuit of").select_option(index=i)
        page.get_by_label("Edges of the circuit").press("End")
        assert words in saved(page, "Save the circuit")
    page.get_by_label("Circuit of").select_option(index=0)
    slider = page.get_by_label("Edges of the circuit")
    slider.press("Home")
    while page.locator(".middle output").inner_text() != "10 edges":
        slider.press("ArrowRight")
    assert downloaded(page, "Save the circuit").read_bytes() == Path("circuit.svg").read_bytes()
    point = page.locator("[data-edges]:visible").last
    point.click()
    expect(page.locator(".middle output")).to_have_text(f"{point.get_attribute('data-edges')} edges")


@pytest.mark.parametrize("n_edges", [1, 5, 40])
def test_every_node_of_a_drawn_circuit_leads_to_the_output(task, n_edges):
    ranked, _ = ranked_links(task, data_of(task.example).extent, n_edges)
    assert [link.effect for link in ranked if not link.is_beyond] == [e.effect for e in task.circuit(n_edges)]
    for links in (ranked, *(mean_links(task, basis, n_edges)[0] for basis in ("writes", "features"))):
        reached = {OUTPUT}
        for _ in links:
            reached |= {link.source for link in links if link.receiver in reached}
        assert reached == {node for link in links for node in (link.source, link.receiver)}


def test_a_live_page_patches_a_task_and_its_file_keeps_the_map(page, gpt2, task, tmp_path):
    task.save(path := tmp_path / "t.h5")
    stale = graphs.load_task(path)
    with serving(path, gpt2.tracer) as url:
        page.show(url)
        page.get_by_role("button", name="each MLP").click()
        expect(page.locator(".map img")).to_have_attribute("alt", re.compile("each MLP"), timeout=60_000)
    stale.save(path)
    assert graphs.load_task(path).patchings == [gpt2.tracer.patch(task, each="mlps")]


@pytest.mark.parametrize(
    ("effects", "shown"),
    [
        ([0.3, -0.062, -0.14, 0.996], {".3", "-.06", "-.14", "1"}),
        ([0.004, -0.003], {".004"}),
        ([127, -12.3], {"127", "-12"}),
    ],
)
def test_a_maps_cell_has_its_leading_digits_or_no_number(task, effects, shown):
    heads = [replace(row, effect=effect) for row, effect in zip(task.heads, effects, strict=False)]
    texts = {text.get_text() for text in graphs.plot_head_effects(replace(task, heads=heads)).texts}
    assert texts == shown


def test_a_task_keeps_only_its_own_sweeps_and_each_once(gpt2, task):
    found = gpt2.tracer.patch(task, each="mlps")
    assert task.with_patching(found).with_patching(found).patchings == [found]
    with pytest.raises(ValueError, match="other prompts"):
        task.with_patching(gpt2.tracer.patch(rows(4, seed=1), each="mlps"))
    with pytest.raises(ValueError, match="only sweeps"):
        task.with_patching(replace(found, sweep=[]))
