"""The page in a real Chromium."""

import json
import xml.etree.ElementTree as ET

import pytest
import tiny
from browsing import downloaded, drawn, exported, needs_chromium, node, numbers, settled
from playwright.sync_api import expect
from serving import serving

import graphs
from attribution import Tracer

HOSTILE = "</script><img src=x onerror=alert(1)><!--\u202e"

pytestmark = needs_chromium


def test_from_an_edge_to_its_heads_to_their_terms_the_numbers_are_the_files(page, path):
    graph = graphs.load(path)
    story = next(own for own in graph.explain().heads if own.moves and own.reasons.rival)
    (edge,) = graph.edges(source=story.moves[0].source.name, target=story.moves[0].target.name)
    page.show(exported(path))
    assert len(drawn(page)) <= 40
    source, target = (node(page, name).locator("path").bounding_box() for name in (edge.source, edge.target))
    ends = [
        (box["x"] + box["width"] / 2, box["y"] + box["height"] * side)
        for box, side in ((source, 0), (target, 1))
    ]
    for t in (0.33, 0.12, 0.66, 0.88, 0.25, 0.75):  # somewhere that no badge or other edge covers
        page.mouse.click(*(a + t * (b - a) for a, b in zip(*ends, strict=True)))
        if page.locator(".panel[data-tab=edge] .pair code").all_inner_texts() == [edge.source, edge.target]:
            break
    loadings = sorted(edge.heads.values(), key=abs, reverse=True)
    assert numbers(page, ".panel") == pytest.approx(
        [edge.weight, edge.residual, edge.mlp, *loadings], rel=2e-5
    )

    page.click(f'.parts [data-head="{story.head}"]')
    settled(page, "qk")
    page.get_by_label("Contrast with").select_option(str(story.reasons.rival.key))
    expect(page.locator(".score")).to_contain_text("lead over")
    contrast = graph.qk(story.head, story.query, story.key, versus=story.reasons.rival.key)
    assert numbers(page, ".terms")[:8] == pytest.approx([term.value for term in contrast.terms(8)], abs=1e-5)
    assert numbers(page, ".score") == pytest.approx([contrast.gap], abs=1e-5)

    page.get_by_label("Contrast with").select_option("null")
    expect(page.locator(".terms")).to_contain_text("without it")
    matrix = graph.qk(story.head, story.query, story.key)
    terms = matrix.terms(8)
    values = [term.value for term in terms]
    assert numbers(page, ".terms") == pytest.approx([*values, matrix.score - sum(values)], abs=1e-5)
    assert page.locator(".terms code").all_inner_texts() == [
        side.name for t in terms for side in (t.query, t.key)
    ]
    without = page.locator(".terms td:last-child").all_inner_texts()[: len(terms)]
    assert list(map(float, without)) == pytest.approx([term.attention_without for term in terms], abs=6e-4)
    for side in ("query", "key"):
        assert numbers(page, f"table.{side}")[:-1] == pytest.approx(
            [t.value for t in matrix.terms(6, marginal=side)], abs=1e-5
        )
    expect(page.locator("[data-share=error]")).to_have_text(f"error {matrix.shares()['error']:.0%}")
    page.locator(".panel").evaluate("panel => panel.scrollTo(0, panel.scrollHeight)")
    expect(page.locator(".heat .scale")).to_be_visible()
    cells = page.locator("[data-term]").evaluate_all("all => all.map(cell => +cell.dataset.term)")
    assert sum(cells) == pytest.approx(matrix.score, abs=1e-4) and len(cells) > 4

    page.get_by_label("Attention", exact=True).select_option("true")
    settled(page, "qk")
    weights = page.locator("[data-weight]").evaluate_all("all => all.map(bar => +bar.dataset.weight)")
    assert weights[:5] == pytest.approx(sorted(matrix.attention_row * matrix.value_norms)[::-1][:5], rel=1e-5)
    page.locator('.picture [data-node*=":f"]').first.hover()
    expect(page.locator(".tooltip")).to_contain_text("fires on")


def test_a_live_page_steers_computes_terms_expands_and_traces(page, path, gpt2):
    graph, feature = graphs.load(path), gpt2.feature(1, 4)
    with serving(path, gpt2.tracer) as url:
        page.show(url)
        page.keyboard.press("5")
        page.get_by_label("Edits").fill(feature)
        page.get_by_label("Heads", exact=True).fill("1.1")
        page.get_by_role("button", name="Run sweep").click()
        page.wait_for_selector(".drawing")
        sweep = gpt2.tracer.steer(graph, feature, side="key", heads="1.1")
        shown = [float(cell) for cell in page.locator(".runs td.number").all_inner_texts()]
        rows = (
            (run.scale, run.probability, run.control, run.other_controls[0].probability) for run in sweep.runs
        )
        assert shown == pytest.approx([x for row in rows for x in row], rel=0.06)
        assert f"{sweep.runs[-1].attention[0].after:.3f}" in page.inner_text(".changes")
        assert graphs.load(path).sweeps == [sweep]

        page.keyboard.press("Escape")
        page.keyboard.press("4")
        page.may_be_refused = True
        for name, value in {"head": "9.3", "query": "3", "key": "2"}.items():
            page.fill(f"[name={name}]", value)
        page.keyboard.press("Enter")
        expect(page.locator(".panel [role=alert]")).to_contain_text("Head 9.3 does not exist")
        page.fill("[name=head]", "2.3")
        page.keyboard.press("Enter")
        page.get_by_label("Contrast with").select_option("rest")
        expect(page.locator(".score")).to_contain_text("over the other keys")
        expected = gpt2.tracer.qk(graph, "2.3", 3, 2, versus="rest").terms(8)
        assert numbers(page, ".terms")[:8] == pytest.approx([term.value for term in expected], abs=1e-5)

        name = next(own for own in drawn(page) if graph.node(own).dropped_abs)
        node(page, name).click()
        with page.expect_event("load"):
            page.get_by_role("button", name="Expand").click()
        settled(page, "node")
        added = {found.name for found in graphs.load(path).nodes()} - {found.name for found in graph.nodes()}
        assert added and added <= set(drawn(page))

        page.get_by_role("button", name="New prompt").click()
        page.get_by_label("Prompt", exact=True).fill("a dog saw")
        page.get_by_role("button", name="Ask why").click()
        expect(page).to_have_title("qktrace: a dog saw")


def test_hostile_tokens_labels_and_notes_stay_text(page, gpt2, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([HOSTILE])
    graph = Tracer.load(gpt2.dictionaries, tokenizer=tokenizer).trace(
        f"the{HOSTILE} cat", target=HOSTILE, max_nodes=30
    )
    name = graph.outputs[0].name
    graph = graph.annotate(labels={name: HOSTILE}, notes={"": HOSTILE}).group({"__proto__": ["L0:token@2"]})
    graph.save(tmp_path / "g.h5")
    page.show(exported(tmp_path / "g.h5"))
    expect(page.locator(".prompt")).to_contain_text(HOSTILE[:-1] + r"\u202e")
    expect(page.get_by_label("Notes on this graph")).to_have_value(HOSTILE)
    node(page, name).click()
    expect(page.locator(".panel h2")).to_contain_text("<img src=x")
    page.locator(".picture [data-head]").first.click()
    settled(page, "qk")
    assert page.locator("img").count() == 0
    assert json.loads(downloaded(page, "Download annotations").read_text())["supernodes"] == {
        "__proto__": ["L0:token@2"]
    }
    texts = [
        own.text for own in ET.parse(downloaded(page, "Save SVG")).iter("{http://www.w3.org/2000/svg}text")
    ]
    assert "</script><img" in "".join(filter(None, texts))


def test_search_keys_sliders_and_zoom(page, path):
    graph = graphs.load(path)
    page.show(exported(path))
    hidden = next(own.name for own in reversed(graph.nodes()) if own.name not in drawn(page))
    page.keyboard.press("/")
    page.keyboard.type(f"{hidden}\n")
    settled(page, "node")
    assert hidden in drawn(page) and page.locator(".panel code").first.inner_text() == hidden
    page.keyboard.press("ArrowUp")
    assert graph.node(page.locator(".panel code").first.inner_text()).layer >= graph.node(hidden).layer
    assert page.locator(".panel code").first.inner_text() != hidden

    before = node(page, hidden).bounding_box()
    page.keyboard.press("+")
    assert node(page, hidden).bounding_box()["width"] == pytest.approx(1.25 * before["width"], rel=0.05)
    for title in ("Nodes", "Edges"):
        page.get_by_role("slider", name=title).press("End")
    expect(page.locator("output")).to_have_text(
        [f"{n:,} of {n:,}" for n in (graph.info().nodes, graph.info().edges)]
    )


def test_a_long_prompt_is_folded_and_a_notebook_shows_the_page(page, gpt2, tmp_path):
    with pytest.warns(UserWarning, match="trained on contexts"):
        graph = gpt2.tracer.trace(" ".join([tiny.PROMPT] * 5), max_nodes=30)
    (tmp_path / "notebook.html").write_text(f"<body data-ready>{graph._repr_html_()}", encoding="utf-8")
    page.show((tmp_path / "notebook.html").as_uri())
    expect(page.frame_locator("iframe").locator("[data-folded]").first).to_be_visible()


def test_a_graph_of_writes_opens_on_its_heads_and_leads_to_their_terms(gpt2, page, tmp_path):
    graph = gpt2.write_graph
    page.show(graph.export(tmp_path / "g.html")[0].as_uri())
    story = graph.explain().heads[0]
    write = story.moves[0].target.name
    expect(page.locator(".story").first).to_contain_text(story.reasons.writers[0].query.label)
    node(page, write).click()
    page.get_by_role("button", name=f"Why {story.head} attends").click()
    expect(page.locator("table.terms")).to_be_visible()
    expect(page.locator('[data-share="writes"]')).to_be_visible()

    neuron = next(found.name for found in graph.nodes() if found.kind == "neuron")
    page.get_by_label("Search nodes and heads").fill(neuron)
    page.keyboard.press("Enter")
    expect(page.locator(".tokens", has_text="driven by").first).to_be_visible()
