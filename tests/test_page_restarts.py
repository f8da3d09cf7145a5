"""What was typed, pinned or computed outlives closed tabs, restarts and Ctrl-C."""

import random
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

import pytest
from browsing import exported, needs_chromium, numbers, settled
from playwright.sync_api import expect
from serving import serving

import graphs

pytestmark = needs_chromium


@contextmanager
def command_serving(path):
    command = [sys.executable, "-m", "attribution.cli", "view", path, "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[1]
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0


def ask_for_terms(page, head, query, key):
    page.get_by_role("tab", name="QK").click()
    settled(page, "qk")
    for name, value in {"head": head, "query": query, "key": key}.items():
        page.fill(f"[name={name}]", str(value))
    page.keyboard.press("Enter")
    expect(page.locator(".panel h2")).to_contain_text(f"Head {head} from {query} ")


def run_sweep(page, scale):
    page.get_by_role("tab", name="Steering").click()
    page.get_by_label("Edits").fill("1.1")
    page.get_by_label("Scales").fill(str(scale))
    page.get_by_role("button", name="Run sweep").click()
    expect(page.locator(".runs td").first).to_have_text(str(scale), timeout=60_000)


def test_terms_that_were_computed_are_in_the_file_and_on_its_page(page, path, gpt2):
    graph = graphs.load(path)
    assert ("2.3", 5, 2) not in graph.stored_qk()
    with serving(path, gpt2.tracer) as url:
        page.show(url)
        ask_for_terms(page, "2.3", 5, 2)
        page.get_by_label("Split by").select_option("writes,sources")
        expect(page.locator(".command")).to_contain_text("writes,sources")
        page.get_by_label("Contrast with").select_option("rest")
        expect(page.locator(".score")).to_contain_text("over the other keys")
    graph.save(path)  # a copy from before takes nothing away
    for asked in ({}, {"versus": "rest", "basis": "writes,sources"}):
        kept, real = graphs.load(path).qk("2.3", 5, 2, **asked), gpt2.tracer.qk(graph, "2.3", 5, 2, **asked)
        assert kept.keys == real.keys and kept.values == pytest.approx(real.values)
    page.show(exported(path))
    page.get_by_role("tab", name="QK").click()
    page.get_by_label("Head", exact=True).select_option(
        index=1 + graphs.load(path).stored_qk().index(("2.3", 5, 2))
    )
    page.get_by_label("Split by").select_option("writes,sources")
    expect(page.locator(".command")).to_contain_text("writes,sources")
    page.get_by_role("button", name="Subtract its rivals").click()
    expect(page.locator(".score")).to_contain_text("over the other keys")
    assert numbers(page, ".terms")[:8] == pytest.approx([term.value for term in real.terms(8)], abs=1e-5)


def test_a_sweep_that_still_waits_when_the_server_stops_is_saved_elsewhere(page, path, gpt2, recwarn):
    page.may_be_refused = True
    with serving(path, gpt2.tracer) as url:
        page.show(url)
        path.chmod(0o400)
        run_sweep(page, -3)
        expect(page.locator(".status")).to_contain_text("not saved yet", timeout=30_000)
    message = str(recwarn.pop(UserWarning).message)
    assert "read-only" in message and graphs.load(path).sweeps == []
    (sweep,) = graphs.load(message.split()[6].rstrip(",")).sweeps
    assert sweep.runs[0].scale == -3


def test_the_answers_page_says_that_its_tests_are_not_saved_and_saves_them_later(page, path, gpt2):
    path.chmod(0o400)
    with serving(path, gpt2.tracer) as url:
        page.show(f"{url}&ask=why")
        expect(page.locator(".qktrace-answer")).to_be_visible(timeout=60_000)
        expect(page.locator(".unsaved")).to_contain_text("not saved yet", timeout=30_000)
        path.chmod(0o600)
        expect(page.locator(".unsaved")).to_be_hidden(timeout=30_000)
        assert graphs.load(path).why is not None


def test_a_note_that_was_deleted_stays_so_though_its_tab_closed_while_saving(page, path):
    with serving(path) as url:
        page.show(url)
        closing = page.context.new_page()
        closing.add_init_script("setTimeout = setInterval = () => 1")  # no save falls due
        closing.goto(url)
        closing.get_by_label("Notes on this graph").fill("last words")
        closing.goto("about:blank")
        expect(page.get_by_label("Notes on this graph")).to_have_value("last words", timeout=30_000)
        page.get_by_label("Notes on this graph").fill("")
        expect(page.locator(".status")).to_have_text("Saved in the file")
        page.show(url)
        expect(page.get_by_label("Notes on this graph")).to_have_value("")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.sampled(1)
def test_a_random_day_at_the_viewer_loses_nothing(page, gpt2, tmp_path, seed):
    """Two tabs go on being used, whether their server is there, gone, or another one by now."""
    chance = random.Random(seed)
    gpt2.tracer.trace("the cat saw a dog", target=5, max_nodes=30).save(path := tmp_path / "g.h5")
    names = [node.name for node in graphs.load(path).nodes()]
    lines, pins, looks, scales = [], [], [], []
    tabs = [page.context.new_page() for _ in range(2)]
    is_current = [False, False]
    server, ports = ExitStack(), set()

    def restart(is_live):
        server.close()
        is_current[:] = False, False
        url = server.enter_context(
            serving(path, gpt2.tracer, port=None) if is_live else command_serving(path)
        )
        ports.add(urlsplit(url).port)
        return url

    def reopen(who):
        tabs[who].close()
        tabs[who] = page.context.new_page()
        tabs[who].goto(url)
        tabs[who].wait_for_selector("body[data-ready]")
        is_current[who] = True

    actions = ["type"] * 16 + ["pin"] * 6 + ["compute"] * 6 + ["close"] * 6 + ["restart"] * 4
    chance.shuffle(actions)
    with server:
        url = restart(is_live := True)
        for who in range(2):
            reopen(who)
        for step, action in enumerate(actions):
            who = chance.randrange(2)
            if action == "restart":
                url = restart(is_live := not is_live)
            elif action == "close":
                reopen(who)
            elif action == "type":
                tabs[who].get_by_role("tab", name="Overview").click()
                tabs[who].get_by_label("Notes on this graph").press("Control+End")
                lines.append(f"line {step}.")
                tabs[who].keyboard.insert_text(f"\n{lines[-1]}")
            elif action == "pin":
                pins.append(names.pop(chance.randrange(len(names))))
                tabs[who].get_by_label("Search nodes and heads").fill(pins[-1])
                tabs[who].keyboard.press("Enter")
                tabs[who].get_by_role("button", name="Pin", exact=True).click()
            else:
                if not is_live:
                    url = restart(is_live := True)
                if not is_current[who]:
                    reopen(who)
                if step % 2:
                    looks.append((f"{chance.randrange(3)}.{chance.randrange(4)}", 4, chance.randrange(1, 5)))
                    ask_for_terms(tabs[who], *looks[-1])
                else:
                    scales.append(step + 2)
                    run_sweep(tabs[who], scales[-1])
        for tab in tabs:
            tab.close()
        page.show(url)
        page.get_by_label("Notes on this graph").press("Control+End")
        page.keyboard.insert_text("\nthe end")
        expect(page.locator(".status")).to_have_text("Saved in the file", timeout=60_000)

    found = graphs.load(path)
    assert len(ports) == 1
    assert sorted(filter(None, found.annotations.notes[""].split("\n"))) == sorted([*lines, "the end"])
    assert set(found.annotations.pinned) == set(pins) and set(looks) <= set(found.stored_qk())
    assert [sweep.runs[0].scale for sweep in found.sweeps] == scales
