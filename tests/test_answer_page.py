"""The page of a tested graph, which opens on the answer, and the same answer in a notebook and a file."""

import re
import threading
import xml.etree.ElementTree as ET
from dataclasses import replace

import pytest
import tiny
import torch
from browsing import downloaded, exported, needs_chromium, numbers, settled
from patching import Patcher
from playwright.sync_api import expect
from serving import serving

import graphs
from attribution import Tracer
from graphs.plots.why import draw_why

pytestmark = [needs_chromium, pytest.mark.filterwarnings("ignore::graphs.schema.tasks.TaskWarning")]

HOSTILE = "</text><img src=x onerror=alert(1)>"


@pytest.fixture
def tested(gpt2, tmp_path):
    graph = gpt2.writer.trace(tiny.PROMPT, target=5, max_nodes=60)
    gpt2.writer.with_why(graph, gpt2.writer.why(graph)).save(tmp_path / "tested.h5")
    return tmp_path / "tested.h5"


def figures_in(text):
    return set(re.findall(r"[+-]?\d+\.\d+", text))


def test_it_opens_on_the_commands_answer_and_leads_to_a_heads_terms(page, tested):
    graph = graphs.load(tested)
    page.show(exported(tested))
    answer = page.locator(".qktrace-answer")
    expect(answer.locator("h2")).to_have_text(str(graph.why).splitlines()[0])
    assert figures_in(str(graph.why)) <= figures_in(answer.inner_text())
    expect(page.locator(".picture")).to_have_count(0)
    picture = ET.parse(downloaded(page, "Save the picture")).getroot()
    assert (picture.get("width"), picture.get("font-size")) == ("234.0pt", "7.0")

    head = graph.why.heads[1]
    page.get_by_role("button", name=f"QK terms of head {head.head}").click()
    settled(page, "qk")
    expect(page.locator(".score")).to_contain_text(f"Its attention is {head.attention:.2f}")
    expect(page.locator(".picture")).to_be_visible()
    page.get_by_role("button", name="Back to the answer").click()
    expect(answer).to_be_visible()


@pytest.mark.parametrize("basis", ["writer", "tracer"])
def test_a_saved_page_has_the_very_terms_of_each_reason(page, classes, tmp_path, basis):
    tracer = getattr(classes, basis)
    graph = tracer.trace(tiny.PROMPT, target=5, max_nodes=60)
    tracer.with_why(graph, why := tracer.why(graph)).save(tmp_path / "tested.h5")
    page.show(exported(tmp_path / "tested.h5"))
    assert any(head.reasons for head in why.heads)
    for head in (head for head in why.heads if head.reasons):
        page.get_by_role("button", name=f"QK terms of head {head.head}").click()
        expect(page.locator(".panel h2")).to_contain_text(f"Head {head.head} ")
        settled(page, "qk")
        assert numbers(page, ".score") == pytest.approx([head.lead], abs=1e-4)
        marked = sorted(numbers(page, ".terms mark"), reverse=True)
        assert marked == pytest.approx([term.value for term in head.reasons], abs=1e-4)
        page.go_back()


def test_a_substitute_changes_the_attention_and_the_prediction_as_in_the_model(page, gpt2, tested):
    page.may_be_refused = True
    why = graphs.load(tested).why
    token_ids = [*why.token_ids[:2], *tiny.encode(" dog"), *why.token_ids[3:]]
    real = Patcher(gpt2.model).model(torch.tensor([token_ids]), output_attentions=True)
    attention = [f"{real.attentions[h.layer][0, h.number, query, key]:.2f}" for h, query, key in why.triples]
    with serving(tested, gpt2.writer) as url:
        page.show(url)
        page.get_by_title("Position 2").first.click()
        page.get_by_label("Substitute").fill(" two words")
        page.keyboard.press("Enter")
        expect(page.locator(".answer [role=alert]:visible")).to_contain_text("token")
        page.get_by_label("Substitute").fill("dog")
        page.keyboard.press("Enter")
        expect(page.locator(".choices .changed")).to_have_text("dog")
        now = page.locator(".variant td:last-child").all_inner_texts()
        assert now[1:] == attention
        assert float(now[0]) == pytest.approx(float(real.logits[0, -1].softmax(-1)[5]), rel=0.1)
        page.get_by_role("button", name="undo").click()
        expect(page.locator(".choices .changed")).to_have_count(0)


def test_a_typed_prompt_shows_its_progress_and_can_be_cancelled(page, gpt2, tmp_path, monkeypatch):
    page.may_be_refused = True
    why = Tracer.why

    def stalled(self, graph, watch):
        for _ in range(400):
            watch(0.25)
            threading.Event().wait(0.05)

    with serving([], gpt2.writer, folder=tmp_path / "traced") as url:
        monkeypatch.setattr(Tracer, "why", stalled)
        page.show(url)
        page.keyboard.type("the cat saw the\n")
        expect(page.get_by_label("Progress")).to_have_attribute("value", "0.25")
        page.get_by_role("button", name="Cancel").click()
        expect(page.locator(".asking [role=alert]")).to_have_text("It was cancelled.")
        assert not list(tmp_path.glob("traced/*.h5"))
        monkeypatch.setattr(Tracer, "why", why)
        page.get_by_role("button", name="Ask why").click()
        expect(page.locator(".qktrace-answer h2")).to_contain_text("depends on")


def test_why_tells_its_progress_and_stops_when_asked(gpt2):
    seen = []
    gpt2.writer.why(tiny.PROMPT, watch=seen.append)
    assert seen == sorted(seen) and 0 < seen[0] < seen[-1] <= 1
    with pytest.raises(ZeroDivisionError):
        gpt2.writer.why(tiny.PROMPT, watch=lambda done: done / 0)


def test_a_page_that_cannot_be_given_is_a_sentence(page, tested):
    page.may_be_refused = True
    with serving(tested) as url:
        page.show(url)
        page.goto(url.replace("token=", "token=old"))
        expect(page.locator("body")).to_have_text(re.compile(r"^The token is missing[^{]*\.$"))


def test_a_notebook_shows_the_answer_with_no_script_and_tokens_stay_text(page, tested, tmp_path):
    why = graphs.load(tested).why
    why = replace(why, tokens=[HOSTILE] * len(why.tokens), text=HOSTILE)
    (tmp_path / "cell.html").write_text(f"<meta charset=utf-8><body data-ready>{why._repr_html_()}", "utf-8")
    page.show((tmp_path / "cell.html").as_uri())
    expect(page.locator("li")).to_have_count(len(why.heads))
    expect(page.locator("dl").first).to_contain_text(HOSTILE)
    expect(page.locator("img, script")).to_have_count(0)


@pytest.mark.parametrize("tokens", [["a"], [" unmistakably"], ["日本語の"]])
@pytest.mark.parametrize("more", [0, 500])
def test_the_drawing_stays_within_a_column(page, tested, tmp_path, tokens, more):
    why = graphs.load(tested).why
    why = replace(why, tokens=tokens * (len(why.tokens) + more))
    (tmp_path / "cell.html").write_text(f"<meta charset=utf-8><body data-ready>{draw_why(why)}", "utf-8")
    page.show((tmp_path / "cell.html").as_uri())
    whole, *texts = page.locator("svg, text").evaluate_all(
        "all => all.map(e => e.getBoundingClientRect().toJSON())"
    )
    assert all(head.head in page.locator("svg").text_content() for head in why.heads if head.is_a_look)
    for text in texts:
        assert all(text[side] >= whole[side] - 1 for side in ("left", "top"))
        assert all(text[side] <= whole[side] + 1 for side in ("right", "bottom"))


def test_the_command_draws_the_same_picture(qktrace, tmp_path):
    assert ".svg" in qktrace("why 'the cat' --model model --plot why.png", code=2)
    qktrace(f"why '{tiny.PROMPT}' --model model --plot why.svg --out why.h5")
    assert (tmp_path / "why.svg").read_text("utf-8") == draw_why(graphs.load(tmp_path / "why.h5").why)


def test_a_page_tells_why_an_expert_was_chosen_and_the_file_keeps_that(page, setups, tmp_path):
    setup = setups("mixtral")
    setup.write_graph.save(path := tmp_path / "g.h5")
    name = next(node.name for node in setup.write_graph.nodes() if node.kind == "expert")
    margin = pytest.approx(setup.writer.run(tiny.PROMPT).router(name).margin)
    with serving(path, setup.writer) as url:
        page.show(f"{url}&node={name}")
        page.get_by_role("button", name="Why it was chosen").click()
        expect(page.locator(".router")).to_be_visible()
        assert sum(numbers(page, ".router")) == margin
    setup.writer.with_why(setup.write_graph, setup.writer.why(setup.write_graph)).save(tmp_path / "tested.h5")
    for file in (path, tmp_path / "tested.h5"):
        page.show(f"{exported(file)}?node={name}")
        settled(page, "node")
        assert sum(numbers(page, ".router")) == margin


def test_a_live_page_tests_a_graph_that_has_no_tests(page, gpt2, tmp_path):
    gpt2.writer.trace(tiny.PROMPT, target=5, max_nodes=60).save(path := tmp_path / "g.h5")
    with serving(path, gpt2.writer) as url:
        page.show(url)
        page.get_by_role("button", name="Test them").click()
        expect(page.locator(".qktrace-answer h2")).to_contain_text("depends on", timeout=60_000)
    assert graphs.load(path).why == gpt2.writer.why(graphs.load(path))


def test_a_prompt_that_cannot_be_tested_says_why(page, gpt2, tmp_path, monkeypatch):
    def refuse(self, graph, watch):
        raise ValueError("it is too long")

    monkeypatch.setattr(Tracer, "why", refuse)
    with serving([], gpt2.writer, folder=tmp_path / "traced") as url:
        page.show(url)
        page.keyboard.type("the cat saw the\n")
        expect(page.locator(".panel .warning")).to_contain_text("could not be tested, because it is too long")
