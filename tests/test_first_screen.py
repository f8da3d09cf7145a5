"""What a person sees at 1366 x 768 before they touch anything, on a real model."""

from itertools import combinations
from pydoc_data.topics import topics

import pytest
from browsing import needs_chromium, overlap, settled
from playwright.sync_api import expect
from transformers import AutoTokenizer

from attribution import AttentionScore, Tracer

pytestmark = [needs_chromium, pytest.mark.pretrained]

MODEL = "distilbert/distilgpt2"
FERRY = "The ferry stopped at Port Ellery before noon. Tourists rarely visit Port"
JAPANESE = "田中さんは東京に住んでいます。昨日、私は駅で田中さんに会いました。田"
# Every piece of text that is on the screen, with its size there. Each line of a text is a piece.
LABELS = """() => {
  const found = [];
  const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    const element = walker.currentNode.parentElement;
    if (!walker.currentNode.data.trim() || !element.checkVisibility() || element.closest("title")) continue;
    const text = walker.currentNode.data;
    const range = document.createRange();
    range.selectNode(walker.currentNode);
    const { a, b } = element.getScreenCTM?.() ?? { a: 1, b: 0 };
    const size = Number.parseFloat(getComputedStyle(element).fontSize) * Math.hypot(a, b);
    const scroller = element.closest(".prompt, .panel, .columns > div") ?? document.body;
    const frame = scroller.getBoundingClientRect();
    for (const { left, right, top, bottom } of range.getClientRects()) {
      const middle = (top + bottom) / 2;
      if (middle > frame.top && middle < Math.min(frame.bottom, innerHeight))
        found.push({ text, size, left, right, top: middle - size / 2, bottom: middle + size / 2 });
    }
  }
  return found;
}"""


@pytest.fixture(scope="module")
def tracer():
    return Tracer.load(model=MODEL, device="cpu")


def long_prompt(n_tokens):
    encode = AutoTokenizer.from_pretrained(MODEL).encode
    start = encode("<|endoftext|>Professor Hawthorne wrote these notes. ")
    end = encode("\nNobody had ever doubted Professor")
    filling = encode(" ".join(topics["specialnames"].split()[:n_tokens]), verbose=False)
    return [*start, *filling[: n_tokens - len(start) - len(end)], *end]


def assert_can_be_read(page):
    labels = page.evaluate(LABELS)
    assert len(labels) > 50
    assert [
        label for label in labels if label["size"] < 10 or label["left"] < 0 or label["right"] > 1366
    ] == []
    assert [(a["text"], b["text"]) for a, b in combinations(labels, 2) if overlap(a, b)] == []


def assert_tells_the_story(page, graph):
    assert_can_be_read(page)
    boxes = page.locator(".picture [data-node], .picture [data-head]").evaluate_all(
        "all => all.map(shape => shape.getBoundingClientRect().toJSON())"
    )
    assert not any(overlap(*pair) for pair in combinations(boxes, 2))
    area = page.locator(".area").bounding_box()
    picture = page.locator(".edges > g").bounding_box()
    assert picture["width"] > 0.9 * area["width"] and picture["height"] > 0.75 * area["height"]
    expect(page.locator(".prompt .last").first).to_be_in_viewport(ratio=0.9)
    expect(page.locator(".prediction").first).to_contain_text(f"{graph.predictions[0].probability:.3f}")

    stories = graph.explain().heads
    expect(page.locator(".story").nth(2)).to_be_in_viewport(ratio=1)
    badges = page.locator(".picture [data-head]")
    looks = badges.evaluate_all("all => all.map(badge => badge.dataset.head)")
    assert {f"{story.head},{story.query},{story.key}" for story in stories} <= set(looks)
    for i, look in enumerate(looks):
        head, query, _ = look.split(",")
        badges.nth(i).click()
        settled(page, "qk")
        expect(page.locator(".panel h2")).to_contain_text(f"Head {head} ")
        expect(page.locator(".panel h2")).to_contain_text(f"from {query} ")
        assert page.locator(".terms [data-value]").count() > 1
    page.mouse.move(0, 0)
    assert_can_be_read(page)


@pytest.mark.parametrize("prompt", [FERRY, 150, 1000, JAPANESE], ids=["15", "150", "1000", "Japanese"])
def test_a_prompts_first_screen(page, tracer, tmp_path, prompt, is_thorough):
    if prompt == 1000 and not is_thorough:
        pytest.skip("the longest prompt is for --all-cases")
    graph = tracer.trace(long_prompt(prompt) if isinstance(prompt, int) else prompt)
    page.show(graph.export(tmp_path / "g.html")[0].as_uri())
    if isinstance(prompt, str):
        assert page.locator(".prompt").inner_text() == prompt
    else:
        assert len(graph.tokens) == prompt and page.locator("[data-folded]").count() > 0
    assert_tells_the_story(page, graph)


def test_a_scores_first_screen_in_token_features(page, tmp_path):
    tracer = Tracer.load(model=MODEL, device="cpu", token_features=True)
    graph = tracer.trace(FERRY, target=AttentionScore("3.10", -1, 6))
    page.show(graph.export(tmp_path / "g.html")[0].as_uri())
    expect(page.locator(".explained")).to_contain_text("This is a score's graph")
    assert_tells_the_story(page, graph)


def test_a_tasks_first_screen_and_its_examples(page, tracer, tmp_path):
    names = ["Mary", "John", "Anna", "Paul", "Kate", "Mark", "Lisa"]
    text = "When {} and {} went to the store, {} gave a drink to".format
    rows = [
        {"prompt": text(a, b, b), "counterfactual": text(c, d, a), "target": f" {a}", "against": f" {b}"}
        for a, b, c, d in zip(names, names[1:], names[2:], names[3:], strict=False)
    ]
    task = tracer.task(rows, tmp_path / "t.h5", leading=4, sizes=[2, 10], estimate="gradient")
    page.show(task.example.export(tmp_path / "t.html")[0].as_uri())
    assert_can_be_read(page)
    for part in (".map", ".curve-of-heads", ".circuit", ".pairs"):
        expect(page.locator(part)).to_be_in_viewport(ratio=0.99)
    for account in task.accounts:
        page.locator(f'.circuit [data-head="{account.head}"]').first.click()
        expect(page.locator(".account h2")).to_contain_text(f"Head {account.head}:")

    page.get_by_role("button", name="Open the example's graph").click()
    page.wait_for_selector(".story")
    assert page.locator(".twin mark").count() == 3
    assert_tells_the_story(page, task.example)
