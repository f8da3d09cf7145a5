"""What is done on a page is kept, whatever other tabs and processes do meanwhile."""

import json
import random
import subprocess
import sys
import time
from contextlib import ExitStack, nullcontext
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from browsing import downloaded, drawn, exported, needs_chromium, node
from click.testing import CliRunner
from playwright.sync_api import expect
from serving import serving

import graphs
from attribution.cli import main

pytestmark = needs_chromium


def refocus(page):
    """The page then looks at its file at once, and not within two seconds."""
    page.evaluate("dispatchEvent(new Event('focus'))")


def annotate(page):
    first, second, third = [name for name in drawn(page) if ":f" in name][:3]
    node(page, first).click()
    page.keyboard.press("p")
    page.get_by_label("Label").fill("my label")
    expect(node(page, first)).to_contain_text("my label")
    page.get_by_label("Note", exact=True).fill("my note")
    for name in (second, third):
        node(page, name).click(modifiers=["Shift"])
    page.keyboard.press("g")
    page.keyboard.type("pair\n")
    expect(node(page, "pair")).to_be_visible()
    return first, second, third


def assert_annotated(page, graph, names):
    first, *members = names
    expect(node(page, first)).to_contain_text("my label")
    expect(node(page, first).locator("circle")).to_be_visible()
    assert "pair" in drawn(page) and not set(members) & set(drawn(page))
    assert graph.annotations == graphs.Annotations(list(names), {first: "my label"}, {first: "my note"})
    assert [(own.name, own.nodes) for own in graph.supernodes()] == [("pair", members)]


def test_work_on_a_static_page_survives_a_reload_and_can_be_put_in_the_file(page, path):
    page.show(url := exported(path))
    names = annotate(page)
    page.show(url)
    file = downloaded(page, "Download annotations")
    imported(path, file)
    assert_annotated(page, graphs.load(path), names)


def test_work_on_a_served_page_is_in_the_file_even_after_a_hasty_reload(page, path):
    with serving(path) as url:
        page.show(url)
        path.chmod(0o400)  # no save gets through
        names = annotate(page)
        expect(page.locator(".status")).to_contain_text("read-only")
        page.show(url + "&graph=0")
        page.problems.remove("")  # the browser has asked whether to leave
        expect(page.locator(".status")).to_contain_text("read-only")
        path.chmod(0o600)
        refocus(page)
        expect(page.get_by_role("status").last).to_have_text("Saved in the file")
        page.evaluate("localStorage.clear()")
        page.show(url + "&graph=0")
        assert_annotated(page, graphs.load(path), names)
    page.may_be_refused = True


@pytest.mark.parametrize("is_served", [False, True])
def test_two_tabs_and_a_pruned_copy_lose_nothing_of_one_anothers(page, path, is_served):
    graphs.load(path).prune(8).save(small := path.with_name("small.h5"))
    with serving(path) if is_served else nullcontext(exported(path)) as url:
        other = page.context.new_page()
        other.goto(url)
        page.show(url)
        names = annotate(page)
        other.get_by_label("Notes on this graph").fill("from the other tab")
        expect(other.locator(".status")).to_contain_text("Saved in")
        other.goto(exported(small))
        node(other, graphs.load(small).outputs[0].name).click()
        other.keyboard.press("p")
        other.keyboard.press("p")
        page.show(url)
        expect(page.get_by_label("Notes on this graph")).to_have_value("from the other tab")
        work = json.loads(downloaded(page, "Download annotations").read_text())
    assert (work["supernodes"], work["labels"]) == ({"pair": list(names[1:])}, {names[0]: "my label"})


def note(page):
    return page.get_by_label("Notes on this graph")


def type_and_save(page, text):
    note(page).fill(text)
    expect(page.locator(".status")).to_contain_text("Saved in", timeout=30_000)


def notes_in(path):
    return graphs.load(path).annotations.notes.get("", "").split("\n")


@pytest.mark.parametrize("is_served", [False, True])
def test_a_tab_shows_what_another_types(page, path, is_served):
    with serving(path) if is_served else nullcontext(exported(path)) as url:
        other = page.context.new_page()
        other.goto(url)
        page.show(url)
        type_and_save(page, "first")
        expect(note(other)).to_have_value("first")
        type_and_save(other, "first, and second")
        refocus(page)
        expect(note(page)).to_have_value("first, and second")


def test_two_tabs_that_have_not_heard_of_each_other_keep_both_texts(page, path):
    with serving(path) as url:
        other = page.context.new_page()
        other.route("**/api/graphs/0", lambda route: route.abort())
        other.goto(url)
        page.show(url)
        type_and_save(page, "one")
        note(other).fill("two")
        other.unroute("**/api/graphs/0")  # it now has a change to send, and sends that before it looks
        expect(note(other)).to_have_value("one\ntwo", timeout=30_000)
    assert notes_in(path) == ["one", "two"]


def imported(path, file):
    assert CliRunner().invoke(main, ["annotate", str(path), str(file), "--out", str(path)]).exit_code == 0


def load(page, file):
    page.locator("input[type=file]").set_input_files(file)


def test_a_served_page_loads_a_download_by_merging_and_repeats_no_text(page, path):
    with serving(path) as url:
        page.show(url)
        type_and_save(page, "shared\nolder\nbegun")
        file = downloaded(page, "Download annotations")
        type_and_save(page, "shared\nnewer\nbegun, and ended")
        load(page, file)
        expect(note(page)).to_have_value("shared\nnewer\nbegun, and ended\nolder")


def test_a_page_with_no_server_loads_a_download_and_shows_the_texts_that_clash(page, path):
    graphs.load(path).annotate(notes={"": "a draught"}).save(path)
    page.show(url := exported(path))
    type_and_save(page, "a draft")
    names = annotate(page)
    file = downloaded(page, "Download annotations")
    page.evaluate("localStorage.clear()")
    page.show(url)
    load(page, file)
    expect(note(page)).to_have_value("a draft")
    expect(node(page, names[0])).to_contain_text("my label")
    type_and_save(page, "newer")
    load(page, file)
    expect(page.locator(".notice")).to_contain_text("The graph: a draft")
    expect(note(page)).to_have_value("newer")


def test_a_new_export_brings_back_nothing_that_was_put_in_the_file_and_deleted_there(page, path):
    page.show(exported(path))
    first, *_ = annotate(page)
    imported(path, downloaded(page, "Download annotations"))
    graphs.load(path).annotate(pinned=[], labels={first: ""}).save(path)
    page.show(exported(path))
    shown = json.loads(downloaded(page, "Download annotations").read_text())
    assert (shown["pinned"], shown["labels"], shown["notes"]) == ([], {}, {first: "my note"})


def test_a_panel_that_is_out_of_date_does_what_its_button_says(page, path):
    """The page has not heard that its supernode is renamed, nor that its node is pinned."""
    graph = graphs.load(path)
    single, *members = [found.name for found in graph.nodes() if found.kind == "feature"][:3]
    graph.group({"old": members}).save(path)
    with serving(path) as url:
        page.add_init_script("setInterval = () => 1")  # it never looks at the file
        page.show(url)
        page.keyboard.type("/old\n")
        graphs.load(path).group({"new": ["old"]}).annotate(pinned=[single]).save(path)
        page.get_by_role("button", name="Pin", exact=True).click()
        page.keyboard.type(f"/{single}\n")
        expect(page.locator(".panel code").first).to_have_text(single)
        page.get_by_label("Note", exact=True).fill("still saved")
        expect(page.locator(".status")).to_have_text("Saved in the file")
        expect(page.get_by_role("button", name="Unpin")).to_be_visible()
        imported(path, downloaded(page, "Download annotations"))
    found = graphs.load(path)
    assert found.annotations == graphs.Annotations([single, *members], {}, {single: "still saved"})
    assert [(own.name, own.nodes) for own in found.supernodes()] == [("new", members)]


def test_a_panel_follows_anothers_pin_and_keeps_the_caret(page, path):
    name = graphs.load(path).outputs[0].name
    with serving(path) as url:
        page.show(url)
        node(page, name).click()
        page.get_by_label("Note", exact=True).fill("ac")
        page.keyboard.press("ArrowLeft")
        graphs.load(path).annotate(pinned=[name]).save(path)
        refocus(page)
        expect(page.get_by_role("button", name="Unpin")).to_be_visible()
        page.keyboard.type("b")
        expect(page.get_by_label("Note", exact=True)).to_have_value("abc")
        expect(page.locator(".status")).to_have_text("Saved in the file")


def test_a_supernode_does_not_take_anothers_name(page, path):
    names = [found.name for found in graphs.load(path).nodes() if found.kind == "feature"]
    graphs.load(path).group({"one": names[:1], "two": names[1:2]}).save(path)
    page.show(exported(path))
    page.keyboard.type("/two\n")
    page.get_by_label("Name", exact=True).fill("one")
    page.keyboard.press("Enter")
    expect(page.locator(".notice")).to_contain_text('There is a supernode "one" already')
    expect(page.locator(".panel .member")).to_have_count(1)


def test_the_last_typing_is_saved_when_the_tab_closes(page, path):
    with serving(path) as url:
        closing = page.context.new_page()
        closing.add_init_script("setTimeout = setInterval = () => 1")  # no save falls due
        closing.goto(url)
        note(closing).fill("last words")
        closing.close(run_before_unload=True)
        for _ in range(300):
            if notes_in(path) == ["last words"]:
                break
            page.wait_for_timeout(50)
    assert notes_in(path) == ["last words"]


def test_a_draft_from_when_the_server_was_down_does_not_replace_a_newer_note(page, path):
    with serving(path) as url:
        page.show(url)
    note(page).fill("draft")
    expect(page.locator(".status")).to_contain_text("Not saved")
    graphs.load(path).annotate(notes={"": "newer"}).save(path)
    with serving(path, port=urlsplit(url).port) as url:
        again = page.context.new_page()
        again.goto(url)
        expect(note(again)).to_have_value("newer\ndraft")
        expect(again.locator(".status")).to_have_text("Saved in the file")
    assert notes_in(path) == ["newer", "draft"]
    page.may_be_refused = True


def test_edits_after_a_download_outlive_its_import_and_a_new_export(page, path):
    page.show(exported(path))
    first, *_ = annotate(page)
    file = downloaded(page, "Download annotations")
    node(page, first).click()
    page.keyboard.press("p")
    page.get_by_label("Label").fill("later label")
    page.get_by_label("Note", exact=True).fill("later note")
    imported(path, file)
    page.show(exported(path))
    imported(path, downloaded(page, "Download annotations"))
    found = graphs.load(path).annotations
    assert (found.labels, found.notes) == ({first: "later label"}, {first: "later note"})
    assert first not in found.pinned


def test_two_files_of_one_prompt_keep_their_drafts_apart(page, path):
    graphs.load(path).save(twin := path.with_name("twin.h5"))
    with serving([path, twin]) as url:
        path.chmod(0o400)  # no save gets through
        page.show(url)
        note(page).fill("of the first")
        other = page.context.new_page()
        other.goto(f"{url}&graph=1")
        type_and_save(other, "of the twin")
    assert notes_in(twin) == ["of the twin"]
    page.may_be_refused = True


def test_a_page_whose_file_now_has_another_graph_says_to_reload_and_writes_nothing(page, path, gpt2):
    with serving(path) as url:
        page.show(url)
        gpt2.tracer.trace("a dog", max_nodes=20).save(path)
        note(page).fill("of the old graph")
        expect(page.locator(".status")).to_contain_text("reload the page")
        assert json.loads(downloaded(page, "Download annotations").read_text())["notes"] == {
            "": "of the old graph"
        }
    assert graphs.load(path).annotations == graphs.Annotations()
    page.may_be_refused = True


def test_a_group_of_nodes_that_the_file_has_lost_is_not_called_saved(page, path):
    with serving(path) as url:
        page.show(url)
        graphs.load(path).prune(2).save(path)
        for name in [name for name in drawn(page) if ":f" in name][:2]:
            node(page, name).click(modifiers=["Shift"])
        page.keyboard.press("g")
        page.keyboard.type("pair\n")
        expect(page.locator(".status")).to_contain_text("Not saved whole")
        page.get_by_role("tab", name="Overview").click()
        type_and_save(page, "later")
    assert notes_in(path) == ["later"]
    page.may_be_refused = True


class Writer:
    def __init__(self, path):
        command = [sys.executable, Path(__file__).with_name("writer.py"), path]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.working_on = ("ready",)

    def start(self, change):
        self.working_on = change
        print(json.dumps(change), file=self.process.stdin, flush=True)

    def finish(self, kill=False):
        """The changes that it has reported as saved."""
        if kill:
            self.process.kill()
        change, self.working_on = self.working_on, None
        answer = change and self.process.stdout.readline().strip()
        assert kill or answer in (None, "ready", "saved")
        return [change] if answer == "saved" else []


@pytest.mark.sampled(0)
def test_every_change_that_was_reported_as_saved_is_in_the_file(page, gpt2, tmp_path):
    """Changes from two tabs and three processes at once, some of which are killed as they work."""
    n_changes = 200
    chance = random.Random(0)
    graph = gpt2.tracer.trace("the cat", target=5, max_nodes=80)  # with few terms, it is quick to save
    graph.with_sweep(gpt2.tracer.steer(graph, "1.1", scales=[0], controls=0)).save(path := tmp_path / "g.h5")
    names = [found.name for found in graph.nodes()]
    ungrouped = list(names)
    saved = []
    n_killed = 0
    with serving(path) as url, ExitStack() as ending:
        tabs = [page, page.context.new_page()]
        page.show(url)
        tabs[1].goto(url)
        writers = [Writer(path) for _ in range(3)]
        ending.callback(lambda: [writer.process.kill() for writer in writers])
        for step in range(n_changes):
            text = f"change {step}."
            if (who := chance.randrange(5)) >= len(writers):
                tab = tabs[who - len(writers)]
                note(tab).press("Control+End")
                tab.keyboard.insert_text(f"\n{text}")
                saved.append(("note", "", text))
                continue
            saved += writers[who].finish()
            kind = chance.choice(["note", "label", "sweep", "group", "prune"])
            name = ungrouped.pop() if kind == "group" else chance.choice(names[:4])
            writers[who].start((kind, name, str(10_000 - step) if kind == "prune" else text))
            if chance.random() < 0.1:
                time.sleep(chance.random() * 0.3)
                saved += writers[who].finish(kill=True)
                writers[who] = Writer(path)
                n_killed += 1
        saved += [change for writer in writers for change in writer.finish()]
        for tab in tabs:
            expect(tab.locator(".status")).to_contain_text("Saved in the file", timeout=60_000)
    found = graphs.load(path)
    assert n_killed >= n_changes // 40 and len(saved) >= n_changes - n_killed
    assert [change for change in saved if not has(found, *change)] == []


def has(graph, kind, name, text):
    if kind == "sweep":
        return [text] in [sweep.heads for sweep in graph.sweeps]
    if kind == "group":
        return graph.node(name).supernode == text
    if kind == "prune":
        return f"pruned to {int(text):,} edges" in graph.provenance.revisions
    return text in (graph.annotations.notes[""] if kind == "note" else graph.annotations.labels[name])
