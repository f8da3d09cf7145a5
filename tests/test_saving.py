"""No save and no output path loses a researcher's work."""

import json
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import h5py
import pytest
import tiny
from click.testing import CliRunner

import graphs
from attribution import Features, Tracer, train
from attribution.cli import main
from graphs.io.atomic import locked
from graphs.io.merge import Edit, merge


def qktrace(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def download_of(path, **tables):
    """As the pages of every release write it. Only the later ones add `before`."""
    heading = {
        "format": "qktrace-annotations",
        "format_version": 1,
        "graph": graphs.load(path).provenance.request,
    }
    return json.dumps(
        heading | {"pinned": [], "labels": {}, "notes": {}, "supernodes": {}} | tables, indent=1
    )


@pytest.fixture
def sweeps(gpt2, path):
    return [gpt2.tracer.steer(graphs.load(path), head, scales=[0], controls=0) for head in ("1.1", "1.2")]


def test_writers_that_loaded_one_file_all_keep_their_work(path, sweeps):
    graphs.load(path).annotate(notes={"": "old", "L1:error@1": "goes"}, pinned=["L1:error@2"]).save(path)
    graph = graphs.load(path)
    member = graph.nodes()[3].name
    changed = [
        graph.with_sweep(sweeps[0]),
        graph.with_sweep(sweeps[1]).annotate(pinned=[]),
        graph.annotate(notes={"": "first"}).group({"mine": [member]}),
        graph.annotate(notes={"": "second", "L1:error@1": ""}),
        graph.prune(100),
    ]
    with ThreadPoolExecutor(5) as pool:
        list(pool.map(lambda one: one.save(path), changed))
    found = graphs.load(path)
    assert sorted(found.annotations.notes.pop("").split()) == ["first", "second"]
    assert found.annotations == graphs.Annotations()
    assert sorted(sweep.heads for sweep in found.sweeps) == [["1.1"], ["1.2"]]
    assert (found.node(member).supernode, found.provenance.revisions) == ("mine", ["pruned to 100 nodes"])
    assert [file.name for file in path.parent.iterdir()] == [path.name]


def test_one_writers_own_later_changes_replace_its_earlier_ones(gpt2, tmp_path, sweeps):
    graph = gpt2.tracer.trace(tiny.PROMPT, target=5, max_nodes=120).with_sweep(sweeps[0])
    for text in ("first", "second", ""):
        graph = graph.annotate(notes={"": text})
        graph.save(path := tmp_path / "own.h5")
        assert graphs.load(path).annotations == graph.annotations
    graph.prune(20).save(path)
    graph.save(path)
    assert (graphs.load(path).info(), graphs.load(path).sweeps) == (graph.info(), sweeps[:1])
    graphs.load(path).annotate(notes={"": "another's"}).save(path)
    graph.save(path, overwrite=True)
    assert graphs.load(path).annotations == graphs.Annotations()


def test_tracing_onto_a_graph_keeps_its_work_or_sets_it_aside(gpt2, tmp_path):
    path = tmp_path / "g.h5"
    options = "--dictionaries", gpt2.dictionaries, "--max-nodes", 30, "--out", path
    qktrace("trace", tiny.PROMPT, *options)
    qktrace("steer", path, "--node", "1.1", "--out", path)
    graphs.load(path).annotate(notes={"": "days of work"}).save(path)
    assert "kept as" not in qktrace("trace", tiny.PROMPT, *options).output
    assert (graphs.load(path).annotations.notes, len(graphs.load(path).sweeps)) == ({"": "days of work"}, 1)

    before = path.read_bytes()
    result = qktrace("trace", "a dog", *options)
    assert result.exit_code == 0 and f"kept as {tmp_path / 'g.kept-1.h5'}" in result.output
    assert (tmp_path / "g.kept-1.h5").read_bytes() == before
    assert (graphs.load(path).tokens[-1], graphs.load(path).sweeps) == (" dog", [])
    assert "kept as" not in qktrace("trace", "the dog", *options).output


def test_a_pruning_that_would_drop_anothers_group_sets_the_file_aside(path):
    graph = graphs.load(path)
    small = graph.prune(10)
    (weakest, *_) = {node.name for node in graph.nodes()} - {node.name for node in small.nodes()}
    graph.group({"theirs": [weakest]}).save(path)
    with pytest.warns(UserWarning, match="g.kept-1.h5"):
        small.save(path)
    assert graphs.load(path.with_name("g.kept-1.h5")).node(weakest).supernode == "theirs"


def test_pruning_a_file_in_place_keeps_the_groups_that_it_would_break(path):
    graphs.load(path).group({"mine": [node.name for node in graphs.load(path).nodes()[-5:]]}).save(path)
    assert "g.kept-1.h5" in qktrace("prune", path, "--max-nodes", 5, "--out", path).output
    assert len(graphs.load(path.with_name("g.kept-1.h5")).supernodes()[0].nodes) == 5


@pytest.mark.filterwarnings("error")
def test_a_file_that_the_user_has_open_keeps_its_work(path):
    graph = graphs.load(path)
    graph.annotate(notes={"": "theirs"}).save(path)
    with h5py.File(path):
        graph.annotate(notes={"": "ours"}).save(path)
    assert graphs.load(path).annotations.notes == {"": "theirs\nours"}


def test_saving_again_undoes_no_other_writers_expansion(gpt2, path):
    graph = graphs.load(path).annotate(notes={"": "mine"})
    expanded = gpt2.tracer.expand(graphs.load(path), "L3:error@8", top=200)
    expanded.save(path)
    for _ in range(2):
        graph.save(path)
        assert graphs.load(path).info().nodes == expanded.info().nodes > graph.info().nodes


def test_a_file_that_was_made_anew_gets_the_graphs_work_back(path, sweeps):
    bare = graphs.load(path)
    graph = bare.annotate(notes={"": "mine"}).with_sweep(sweeps[0])
    graph.save(path)
    bare.save(path, overwrite=True)
    graph.save(path)
    assert (graphs.load(path).annotations, graphs.load(path).sweeps) == (graph.annotations, graph.sweeps)


def test_the_sweeps_of_a_model_with_another_config_are_set_aside(tmp_path):
    model = tiny.model("gpt2")
    tracer = Tracer.load(model=model, tokenizer=tiny.tokenizer())
    graph = tracer.trace(tiny.PROMPT, max_nodes=15)
    graph.with_sweep(tracer.steer(graph, "1.1")).save(tmp_path / "g.h5")
    model.transformer.h[0].attn.scaling *= 5
    with pytest.warns(UserWarning, match="another graph"):
        Tracer.load(model=model, tokenizer=tiny.tokenizer()).trace(tiny.PROMPT, max_nodes=15).save(
            tmp_path / "g.h5"
        )
    assert graphs.load(tmp_path / "g.h5").sweeps == []


def test_annotate_keeps_what_is_newer_in_the_file_unless_told_not_to(path, tmp_path):
    (tmp_path / "a.json").write_text(download_of(path, notes={"": "downloaded"}))
    graphs.load(path).annotate(notes={"": "newer"}, labels={"L1:error@1": "mine"}).save(path)
    qktrace("annotate", path, tmp_path / "a.json", "--out", path)
    assert graphs.load(path).annotations == graphs.Annotations(
        [], {"L1:error@1": "mine"}, {"": "newer\ndownloaded"}
    )
    qktrace("annotate", path, tmp_path / "a.json", "--out", path, "--overwrite")
    assert graphs.load(path).annotations == graphs.Annotations([], {}, {"": "downloaded"})


def test_a_download_loads_but_for_the_entries_that_do_not_fit(path, tmp_path):
    graphs.load(path).annotate(pinned=["L1:error@2"]).save(path)
    before = {"pinned": {"L1:error@2": [True], "a renamed group": [None]}}
    download = download_of(path, pinned=["a renamed group", "L1:error@1"], notes={"": "kept"}, before=before)
    (tmp_path / "a.json").write_text(download, encoding="utf-8-sig")
    result = qktrace("annotate", path, tmp_path / "a.json", "--out", path)
    assert result.exit_code == 0 and "a renamed group" in result.output
    assert graphs.load(path).annotations == graphs.Annotations(["L1:error@1"], {}, {"": "kept"})


def merged_note(before, ours, theirs):
    return merge({("notes", ""): theirs}, [Edit("notes", "", ours, before)]).get(("notes", ""))


@pytest.mark.parametrize(
    ("before", "ours", "theirs", "expected"),
    [
        (["a"], "b", "c", "c\nb"),
        (["a"], None, "c", "c"),
        (["a"], "b", None, "b"),
        (["a"], "a", None, None),
        ([], "b", "c", "b"),
        (["a\nb\nc"], "A\nb\nc", "a\nb\nC", "A\nb\nC"),
        (["a\nb\nc"], "b\nc", "a\nb\nc\nd", "b\nc\nd"),
        ([None], "a\nb\nc", "a\nB\nc", "a\nB\nb\nc"),
        ([None], "head 1", "head 1 copies", "head 1 copies"),
        ([None], "head 1", "head 10", "head 10\nhead 1"),
        ([None, "tw"], "two", "one\ntw", "one\ntwo"),  # our first request arrived, and its answer was lost
        ([None, "two"], "two\nthree", "one", "one\ntwo\nthree"),  # it never arrived
    ],
)
def test_two_edits_of_one_note(before, ours, theirs, expected):
    assert merged_note(before, ours, theirs) == expected


def test_a_merge_loses_no_new_line_and_merging_again_adds_none():
    texts = [None, "a", "b", "a\nb", "a\nc", "c\na", "a\nb\nc", "a\nc\nb", "ab"]
    for old, ours, theirs in product(texts, repeat=3):
        result = merged_note([old], ours, theirs)
        again = merged_note([old], ours, result)
        lines = [set(text.split("\n") if text else ()) for text in (old, ours, theirs, result)]
        assert (lines[1] | lines[2]) - lines[0] <= lines[3]
        assert result is None or again == result


def test_a_save_keeps_a_files_mode_and_respects_a_read_only_one(gpt2, path, tmp_path):
    features = Features.load(folder := shutil.copytree(gpt2.dictionaries, tmp_path / "dicts"))
    saves = {
        path: lambda text: graphs.load(path).annotate(notes={"": text}).save(path),
        folder / "labels.json": lambda text: features.set_labels({"L1:f1": text}),
    }
    for file, save in saves.items():
        save("first")
        file.chmod(0o640)
        save("second")
        assert stat.S_IMODE(file.stat().st_mode) == 0o640
        file.chmod(0o400)
        before = file.read_bytes()
        with pytest.raises(PermissionError, match="read-only"):
            save("third")
        assert (file.read_bytes(), stat.S_IMODE(file.stat().st_mode)) == (before, 0o400)


def test_no_output_path_replaces_a_part_of_dictionaries_or_a_model_or_a_download(gpt2, path, tmp_path):
    folder = shutil.copytree(gpt2.model.parent, tmp_path / "all")
    (folder / "link.json").symlink_to(folder / "dicts/manifest.json")
    (folder / "notes.json").write_text(download_of(path))
    before = {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    for file in [*before, folder / "dicts/labels.json"]:
        result = qktrace("export", path, "--format", "neuronpedia", "--out", file)
        assert result.exit_code == 2 and "left as it is" in result.output, file
    with pytest.raises(FileExistsError, match="part of dictionaries"):
        graphs.load(path).save(folder / "dicts/manifest.json")
    assert {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()} == before
    for _ in range(2):
        assert qktrace("export", path, "--out", folder / "dicts/mine.json").exit_code == 0
    assert "nodes" in json.loads((folder / "dicts/mine.json").read_text())


@pytest.mark.parametrize(
    "command",
    [
        *(f"export --out out.{suffix}" for suffix in ("csv", "html", "json", "graphml")),
        "qk --head 1.1 --query 8 --key 4 --plot out.svg",
    ],
)
def test_an_output_replaces_only_what_was_written_before_and_not_changed(path, monkeypatch, command):
    monkeypatch.chdir(path.parent)
    name, *options = command.split()
    out = Path(options[-1])
    assert [qktrace(name, path, *options).exit_code for _ in range(2)] == [0, 0]
    for content in (out.read_bytes() + b"my remark", b"prompt,target"):
        out.write_bytes(content)
        result = qktrace(name, path, *options)
        assert result.exit_code == 2 and "left as it is" in result.output and out.read_bytes() == content
    if name == "export":
        assert qktrace(name, path, *options, "--overwrite").exit_code == 0 and out.read_bytes() != content


def test_a_graph_is_saved_over_another_kind_of_file_only_if_told_to(gpt2, tmp_path):
    (text := tmp_path / "prompts.txt").write_text("the cat")
    with h5py.File(activations := tmp_path / "activations.h5", "w") as file:
        file["x"] = [1.0]
    for path in (text, activations):
        before = path.read_bytes()
        with pytest.raises(FileExistsError, match="left as it is"):
            gpt2.graph.save(path)
        assert path.read_bytes() == before
        gpt2.graph.save(path, overwrite=True)
        assert graphs.load(path).token_ids == gpt2.graph.token_ids


def test_a_second_run_into_one_folder_is_refused(gpt2, tmp_path):
    with locked(tmp_path / "prompts"), ThreadPoolExecutor(1) as pool:
        second = pool.submit(gpt2.tracer.trace_prompts, ["a dog"], tmp_path)
        with pytest.raises(FileExistsError, match="another run is tracing"):
            second.result()
    assert gpt2.tracer.trace_prompts(["a dog"], tmp_path)[0].status == "traced"


def test_training_into_an_empty_folder_renames_onto_none_which_windows_would_refuse(
    gpt2, tmp_path, monkeypatch
):
    real = Path.replace

    def as_on_windows(self, target):
        if Path(target).is_dir():
            raise PermissionError("Access is denied")
        return real(self, target)

    monkeypatch.setattr(Path, "replace", as_on_windows)
    (tmp_path / "dicts").mkdir()
    train(gpt2.model, tmp_path / "dicts", **tiny.TRAINING)
    assert (tmp_path / "dicts/manifest.json").is_file()
