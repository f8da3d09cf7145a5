"""The ways through a page: by keyboard, from a term to its writers and back, and from a model alone."""

import re
from collections import Counter

import pytest
import tiny
from browsing import drawn, exported, needs_chromium, node, numbers, settled
from playwright.sync_api import expect
from serving import serving

import graphs
from attribution import AttentionScore, Tracer
from graphs.qk.contrasts import difference, with_whole_directions
from graphs.schema.tokens import readable

pytestmark = needs_chromium


def opened(page, graph, tmp_path):
    page.show(graph.export(tmp_path / "shown.html")[0].as_uri())


def told(graph):
    """The first leading head that has a rival, with its place on the overview."""
    return next((i, story) for i, story in enumerate(graph.explain().heads) if story.reasons.rival)


def tab_to(page, selector):
    for _ in range(60):
        if page.evaluate("selector => document.activeElement.matches(selector)", selector):
            return
        page.keyboard.press("Tab")
    pytest.fail(f"Tab never reaches {selector}")


def test_the_keyboard_goes_from_an_edge_to_a_head_to_a_term_and_back(page, gpt2, tmp_path):
    graph = gpt2.write_graph
    _, story = told(graph)
    opened(page, graph, tmp_path)
    page.keyboard.type(f"/{story.moves[0].target.name}\n")
    settled(page, "node")
    for tab in ("edge", "qk"):
        if tab == "edge":
            page.keyboard.press("Enter")  # from the picture to the node's first edge
        page.keyboard.press("Enter")
        settled(page, tab)
    expect(page.locator(".panel h2")).to_contain_text(f"Head {story.head} ")
    tab_to(page, ".terms .chip")
    name = page.locator(".terms .chip:focus code").inner_text()
    page.keyboard.press("Enter")
    settled(page, "node")
    assert page.locator(".panel code").first.inner_text() == name
    for tab in ("qk", "edge", "node"):
        page.keyboard.press("b")
        settled(page, tab)


def test_signs_and_the_sides_of_a_head_are_not_told_by_colour_alone(page, gpt2, tmp_path):
    opened(page, gpt2.write_graph, tmp_path)
    paths = page.locator(".edges > g > path").evaluate_all(
        "(all, names) => all.map(path => names.map(name => path.getAttribute(name)))",
        ["stroke", "d", "stroke-dasharray", "data-side"],
    )
    bars = {(stroke, d.count("M") == 2 * d.count("l")) for stroke, d, _, side in paths if not side}
    assert bars == {("#0072b2", False), ("#d55e00", True)}
    assert len({dashes for _, _, dashes, side in paths if side}) == 2
    page.locator(".story .head").first.click()
    settled(page, "qk")
    assert all(re.match("[-+]|0$", text) for text in page.locator(".panel .value").all_inner_texts())


def test_a_term_leads_to_its_writers_and_on_to_a_writers_own_terms(page, gpt2, tmp_path):
    graph = gpt2.tracer.trace(tiny.PROMPT, target=AttentionScore("2.1", 8, 4), max_nodes=60)
    i, story = told(graph)
    opened(page, graph, tmp_path)
    page.locator(".story .head").nth(i).click()
    page.get_by_role("button", name="Who wrote the key?").click()
    expect(page.get_by_label("Split by")).to_have_value("writes")
    expected = graph.qk(story.head, story.query, story.key, versus=story.reasons.rival.key, basis="writes")
    assert numbers(page, "table.key")[:3] == pytest.approx(
        [t.value for t in expected.terms(3, marginal="key")], abs=1e-5
    )
    writer = page.locator("[data-writer]").first
    head = writer.get_attribute("data-writer")
    token = re.search(r'from (".*?")', writer.locator("..").locator(".label").text_content())[1]
    writer.click()
    expect(page.locator(".panel h2")).to_contain_text(
        re.compile(rf"Head {head} .* to \d+ {re.escape(token)}$")
    )
    for basis in ("writes", "features"):
        page.get_by_role("button", name="Back").click()
        expect(page.get_by_label("Split by")).to_have_value(basis)


def test_the_overviews_numbers_are_those_that_a_click_opens(page, classes, tmp_path):
    def told(graph):
        return [(i, s) for i, s in enumerate(graph.explain().heads) if s.reasons.leading and s.reasons.held]

    graph = next(
        filter(told, (classes.tracer.trace(tiny.PROMPT, target=t, max_nodes=200) for t in range(5, 20)))
    )
    opened(page, graph, tmp_path)
    stories = told(graph)
    for i, story in stories:
        page.keyboard.press("1")
        expect(page.locator(".story").nth(i)).to_contain_text(story.in_short)
        page.locator(".story .head").nth(i).click()
        page.get_by_role("button", name="show more").click()
        expect(page.locator(".terms tbody tr").nth(12)).to_be_visible()
        assert numbers(page, ".score") == pytest.approx([story.reasons.rival.gap], abs=1e-5)
        assert pytest.approx(story.reasons.leading[0].value, abs=1e-5) in numbers(page, ".terms")


def test_a_twins_terms_are_its_differences(page, gpt2, tmp_path):
    ids = gpt2.graph.token_ids
    graph = gpt2.tracer.trace(ids, counterfactual=[*ids[:2], ids[5], *ids[3:]], target=5, max_nodes=80)
    i, story = told(graph)
    opened(page, graph, tmp_path)
    assert page.locator(".prompt mark").count() == 2
    page.locator(".story .head").nth(i).click()
    for whose in ("difference", "twin", "prompt"):
        page.get_by_label("Terms of").select_option(whose)
        settled(page, "qk")
        matrix = graph.qk(story.head, story.query, story.key, versus=story.reasons.rival.key, of=whose)
        assert numbers(page, ".terms")[:8] == pytest.approx(
            [term.value for term in matrix.terms(8)], abs=1e-5
        )


def test_a_tokens_whole_direction_has_the_terms_and_the_words_that_python_gives_it(page, classes, tmp_path):
    ids = classes.graph.token_ids
    twin = [*ids[:2], *(token + 1 for token in ids[2:])]
    graph = classes.tracer.trace(ids, counterfactual=twin, target=5, max_nodes=80)
    i, story = next((i, one) for i, one in enumerate(graph.explain().heads) if one.head[0] != "0")
    own, theirs = (
        with_whole_directions(graph.qk(story.head, story.query, story.key, of=of))
        for of in ("prompt", "twin")
    )
    opened(page, graph, tmp_path)
    page.locator(".story .head").nth(i).click()
    page.get_by_label("Contrast with").select_option(label="nothing")
    expect(page.get_by_label("split tokens")).not_to_be_checked()
    page.get_by_label("no bias or error").check()
    for whose, matrix in (("difference", difference(own, theirs)), ("prompt", own)):
        page.get_by_label("Terms of").select_option(whose)
        settled(page, "qk")
        terms = matrix.terms(8, features_only=True)
        labels = [side.label.removeprefix("auto: ") for term in terms for side in (term.query, term.key)]
        assert numbers(page, ".terms")[:8] == pytest.approx(
            [term.value for term in terms], rel=1e-4, abs=1e-5
        )
        assert page.locator(".terms .label").all_text_contents() == labels
        assert any(" in place of " in label for label in labels) == (whose == "difference")
    without = page.locator(".terms td:last-child").all_text_contents()[:8]
    assert list(map(float, without)) == pytest.approx([term.attention_without for term in terms], abs=6e-4)


def test_only_what_leads_somewhere_is_a_button(page, path):
    stored = set(graphs.load(path).stored_qk())
    page.show(exported(path))
    page.locator(".story .head").first.click()
    page.get_by_role("button", name="other key").click()
    expect(page.get_by_role("button", name="other key")).to_have_count(0)
    head, query = re.match(r"Head (\S+).* from (\d+)", page.locator(".panel h2").inner_text()).groups()
    links = [int(re.match(r"\d+", text)[0]) for text in page.locator(".attention button").all_inner_texts()]
    assert links and {(head, int(query), key) for key in links} < stored
    assert len(links) < page.locator("[data-weight]").count() - 1


def test_each_family_has_its_own_mark_and_card(page, classes, gpt2, tmp_path):
    marks = {}
    for graph in (classes.graph.prune(140), gpt2.write_graph):
        opened(page, graph, tmp_path)
        for kind, name in {found.kind: found.name for found in reversed(graph.nodes())}.items():
            if kind in ("feature", "on_token", "on_class", "head_key", "neuron", "error"):
                page.keyboard.type(f"/{name}\n")
                expect(page.locator(".panel code").first).to_have_text(name)
                symbol = page.locator(".panel .family path")
                shape = symbol.get_attribute("d"), symbol.get_attribute("stroke-dasharray")
                marks[kind] = shape, page.locator(".panel .family").inner_text()
    assert [len(set(side)) for side in zip(*marks.values(), strict=True)] == [6, 6]


def test_the_panel_folds_and_resizes_and_search_finds_heads(page, path):
    page.show(exported(path))
    width = page.locator(".edges > g").bounding_box()["width"]
    page.get_by_role("button", name="Fold the panel").click()
    page.wait_for_function(
        "width => document.querySelector('.edges > g').getBoundingClientRect().width > width + 300", arg=width
    )
    head, query, _ = graphs.load(path).stored_qk()[0]
    page.keyboard.type(f"/{head}\n")
    expect(page.locator(".panel h2")).to_contain_text(f"from {query} ")
    before = page.locator("aside").bounding_box()["width"]
    page.get_by_role("separator").press("ArrowLeft")
    assert page.locator("aside").bounding_box()["width"] == before + 40

    page.keyboard.type("/L")
    page.get_by_role("button", name="Show more").first.click()
    assert page.locator(".results .chip").count() > 30
    page.keyboard.press("Escape")
    expect(page.locator(".results")).to_be_hidden()


def test_a_model_alone_opens_on_a_prompt_box_and_keeps_its_graphs(page, gpt2, tmp_path):
    page.may_be_refused = True
    with serving([], gpt2.writer, folder=tmp_path / "traced") as url:
        page.show(url)
        page.keyboard.type("the cat saw the")
        expect(page.locator("[data-note=prompt] span")).to_have_text(
            [gpt2.graph.tokens[0], "the", " cat", " saw", " the"]
        )
        page.get_by_label("Twin", exact=True).fill("the dog saw")
        expect(page.locator("[data-note=counterfactual]")).to_contain_text("as many tokens as the prompt")
        page.get_by_role("button", name="Ask why").click()
        expect(page.locator(".asking [role=alert]")).to_have_text(re.compile(r"^[A-Z][^{]*\.$"))
        page.get_by_label("Twin", exact=True).fill("the dog saw the")
        page.get_by_label("Target", exact=True).fill("cat")
        page.get_by_role("button", name='Use " cat"').click()
        page.get_by_role("button", name="Ask why").dblclick()
        page.get_by_role("button", name="Open the graph").click()
        expect(page.locator(".twin mark")).to_have_text("dog")
        page.get_by_role("button", name="New prompt").click()
        page.get_by_role("textbox", name="Twin", exact=True).fill("")
        page.get_by_role("textbox", name="Prompt", exact=True).fill("a dog")
        page.keyboard.press("Enter")
        expect(page).to_have_title("qktrace: a dog")
    assert sorted(file.name for file in (tmp_path / "traced").glob("*.h5")) == [
        "a-dog.h5",
        "the-cat-saw-the.h5",
    ]
    assert "".join(graphs.load(tmp_path / "traced" / "a-dog.h5").tokens[1:]) == "a dog"

    with serving([], gpt2.writer, folder=tmp_path / "traced") as url:
        page.show(url)
        page.get_by_role("button", name="the-cat-saw-the.h5").click()
        page.get_by_role("button", name="Open the graph").click()
        expect(page.locator(".explained")).to_contain_text('the logit of " cat"')


def test_a_heads_list_is_what_the_command_beneath_it_prints(page, classes, qktrace, tmp_path):
    classes.graph.prune(80).save("c.h5")
    page.show(exported(tmp_path / "c.h5"))
    page.locator(".picture [data-head]").first.click()
    for has_rival in (False, True):
        if has_rival:
            page.get_by_role("button", name="Subtract its rivals").click()
            expect(page.locator(".command")).to_contain_text("--versus")
        command = page.locator(".command").inner_text().removeprefix("qktrace ").replace("GRAPH", "c.h5")
        assert ("--versus" in command) == has_rival
        printed = [term["value"] for term in qktrace(f"{command} --top 8 --json")["terms"]]
        assert numbers(page, ".terms")[:8] == pytest.approx(printed, abs=1e-5)


def test_a_heads_loading_is_given_for_each_key_apart(page, gpt2, tmp_path):
    graph = gpt2.graph.prune(300)
    target = next(found for found in graph.nodes() if found.kind == "feature" and found.position > 4)
    by_key = Counter()
    for edge in graph.edges(target=target.name, cross_position=True):
        by_key.update({(head, graph.node(edge.source).position): x for head, x in edge.heads.items()})
    opened(page, graph, tmp_path)
    page.keyboard.type(f"/{target.name}\n")
    settled(page, "node")
    assert len({key for _, key in by_key}) > 1
    assert numbers(page, ".writers") == pytest.approx(sorted(by_key.values(), key=abs)[:-4:-1], rel=1e-3)


def test_the_heaviest_of_several_targets_is_named_first(page, gpt2, tmp_path):
    weights = dict.fromkeys(range(20, 30), 0.1) | {5: -3.0}
    graph = gpt2.tracer.trace(tiny.PROMPT, target=weights, max_nodes=30)
    opened(page, graph, tmp_path)
    expect(page.locator(".explained")).to_contain_text(f'the logits "{graph.targets[-1].token}" × -3,')  # noqa: RUF001


def test_a_long_prompts_header_says_what_the_twin_changes(page, gpt2, tmp_path):
    ids = (gpt2.graph.token_ids + 5 * gpt2.graph.token_ids[1:])[:45]
    graph = gpt2.writer.trace(
        ids, counterfactual=[*ids[:2], ids[5], *ids[3:]], max_nodes=30, estimate="gradient"
    )
    opened(page, graph, tmp_path)
    expect(page.locator("header .changed")).to_contain_text(f'2 "{graph.tokens[2]}" → "{graph.tokens[5]}"')
    expect(page.locator("header .changed")).to_be_in_viewport()
    expect(page.locator(".panel h3").first).to_contain_text("differ most from the twin")


def test_search_finds_a_node_by_the_words_that_it_shows(page, gpt2, tmp_path):
    opened(page, gpt2.write_graph, tmp_path)
    name = next(name for name in drawn(page) if gpt2.write_graph.node(name).kind == "head_key")
    words = node(page, name).locator("text:not([font-weight])").all_text_contents()
    page.get_by_label("Search nodes and heads").fill(" ".join(words))
    assert name in page.locator(".results code").all_inner_texts()


def test_a_number_stays_after_a_right_to_left_token(page, gpt2, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["שלום"])
    graph = Tracer.load(model=gpt2.model, tokenizer=tokenizer).trace("the cat", target="שלום", max_nodes=9)
    opened(page, graph, tmp_path)
    across = (
        node(page, graph.outputs[0].name)
        .locator("text")
        .evaluate("text => [...text.textContent].map((_, i) => text.getStartPositionOfChar(i).x)")
    )
    assert min(across[-3:]) > max(across[1:5])


def test_a_part_of_a_character_is_shown_as_what_it_finishes_or_may_become():
    field = "田".encode()
    assert readable(field[2:], [b"a", field[:2]]) == "田⟨2/2⟩"
    assert readable(b" " + field[:2]) == r" \xe7\x94⟨CJK⟩"
    assert [readable(token) for token in (b" cat", b"\xd7", b"\x94")] == [" cat", r"\xd7⟨Hebrew⟩", r"\x94"]


def test_a_file_that_is_no_download_gets_a_sentence(page, path, tmp_path):
    page.show(exported(path))
    (tmp_path / "notes.json").write_text("{not JSON")
    page.locator("input[type=file]").set_input_files(tmp_path / "notes.json")
    expect(page.locator(".notice span")).to_have_text("That file holds no annotations.")
    node(page, drawn(page)[0]).click()
    page.keyboard.press("1")
    expect(page.locator(".selection rect")).to_have_count(0)
