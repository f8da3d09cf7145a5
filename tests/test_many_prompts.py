"""A file of prompts into a folder of graphs."""

import json

import pytest
import tiny

import graphs

PROMPTS = ["the cat", "the cat saw", "a dog", "the dog and the cat", "the cat saw a"]


def text_of(path):
    return "".join(graphs.load(path).tokens[1:])


@pytest.fixture
def trace(gpt2, tmp_path):
    def run(content, name="prompts.txt", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return gpt2.tracer.trace_prompts(tmp_path / name, tmp_path / "out", **{"max_nodes": 30, **options})

    return run


def test_each_prompt_gets_the_graph_that_trace_gives_whatever_the_files_encoding(trace, gpt2):
    results = trace("\n".join(PROMPTS))
    assert [(r.line, r.path.name, r.status) for r in results] == [
        (n, f"{n:05}.h5", "traced") for n in range(1, 6)
    ]
    for result, prompt in zip(results, PROMPTS, strict=True):
        assert graphs.load(result.path).edges() == gpt2.tracer.trace(prompt, max_nodes=30).edges()
    again = trace(("\r\n\r\n".join(PROMPTS) + "\r\n").encode("utf-16"))
    assert [(r.line, r.status) for r in again] == [(n, "reused") for n in (1, 3, 5, 7, 9)]


def test_a_stopped_run_resumes_where_it_was(trace, gpt2, monkeypatch):
    real, seen = gpt2.tracer.trace, []

    def stopping(ids, **options):
        seen.append(ids)
        if len(seen) == 3:
            raise KeyboardInterrupt
        return real(ids, **options)

    monkeypatch.setattr(gpt2.tracer, "trace", stopping)
    with pytest.raises(KeyboardInterrupt):
        trace("\n".join(PROMPTS))
    assert [r.status for r in trace("\n".join(PROMPTS))] == ["reused"] * 2 + ["traced"] * 3
    assert len(seen) == 6


def test_another_requests_graph_is_replaced_only_when_asked(trace):
    (first,) = trace("the cat")
    for content, options in (("a dog", {}), ("the cat", {"max_nodes": 31}), ("the cat", {"target": " dog"})):
        (result,) = trace(content, **options)
        assert result.status == "failed" and "--overwrite" in result.error
    assert text_of(first.path) == "the cat"
    assert trace("a dog", overwrite=True)[0].status == "traced" and text_of(first.path) == "a dog"
    first.path.write_text("notes")
    assert "is not a graph" in trace("a dog", overwrite=True)[0].error
    assert first.path.read_text() == "notes"


def test_records_carry_their_own_names_prompts_and_targets(trace):
    (word,) = tiny.encode(" dog")  # after a word, an answer's leading space is never in doubt
    records = [
        {"prompt": "the cat\nsaw", "name": "two lines", "note": "mine"},
        {"token_ids": [5, word, 7], "target": [8, " cat"], "position": 2},
        {"messages": [{"role": "user", "content": "a"}]},
        {"text": "a", "prefill": "the"},
        {"prompt": tiny.PROMPT, "head": "1.1", "query": -1, "key": 2},
        "the dog",
    ]
    with pytest.warns(UserWarning, match="note is not used|the prompts are ids too"):
        results = trace("\n".join(map(json.dumps, records)), "prompts.jsonl", target=" dog", against=" saw")
    first, ids, messages, prefilled, score, plain = (graphs.load(result.path) for result in results)
    assert (results[0].path.name, text_of(results[0].path)) == ("two lines.h5", "the cat\nsaw")
    assert [(g.targets[0].token, g.against.token) for g in (first, plain)] == [(" dog", " saw")] * 2
    assert (ids.token_ids, ids.provenance.position, len(ids.targets)) == ([0, 5, word, 7], 2, 2)
    assert ids.against.token == " saw"
    assert ["".join(g.tokens) for g in (messages, prefilled)] == ["<s>[u]a;[a]", "<s>[u]a;[a]the"]
    assert [node.name for node in score.outputs] == ["query:1.1@8", "key:1.1@2"]


def test_shared_options_reach_messages_and_leave_a_scores_position_alone(trace):
    user = {"role": "user", "content": "a"}
    records = [
        {"messages": [user]},
        {"messages": [user, {"role": "assistant", "content": "the"}]},
        {"prompt": "a", "head": "1.1", "query": 4, "key": 2},
        {"token_ids": [5, 6, 7]},
    ]
    *traced, ids = trace("\n".join(map(json.dumps, records)), "p.jsonl", prefill=" dog", position=3)
    assert [text_of(result.path) for result in traced] == ["[u]a;[a] dog", "[u]a;[a]the", "[u]a;[a] dog"]
    assert "text or messages" in ids.error


def test_a_reused_graph_says_that_it_was_pruned(trace):
    (first,) = trace("the cat")
    graphs.load(first.path).prune(20).save(first.path)
    assert trace("the cat")[0].warnings[0] == "since it was traced, it was pruned to 20 nodes"


def test_a_bad_line_is_reported_and_the_rest_are_traced(trace, tmp_path, capsys):
    bad = {
        b'{"prompt": "the': "not JSON",
        b"[1, 2]": "not a record",
        b'{"name": "x"}': "has 0 prompts",
        b'{"prompt": 5}': "its prompt cannot be used",
        b'{"prompt": "a", "head": 1.10, "query": 1, "key": 1}': "its head cannot be used",
        b'{"prompt": "a", "head": "1.1"}': "give all three",
        b'{"prompt": "a", "name": "../a"}': "cannot name a file",
        b'{"prompt": "a", "name": "FIRST"}': "line 1 has the name",
        b'{"prompt": "a", "target": ["two words", "a"]}': "not one",
        b'{"prompt": ""}': "empty",
        json.dumps({"token_ids": [5] * 60}).encode(): "at most 48",
    }
    results = trace(b"\n".join([b'{"prompt": "a", "name": "first"}', *bad, b'{"prompt": "the cat"}']))
    assert [r.status for r in results] == ["traced", *["failed"] * len(bad), "traced"]
    for result, message in zip(results[1:], bad.values(), strict=False):
        assert message in result.error
    assert "line 2: it is not JSON" in capsys.readouterr().err
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["00013.h5", "first.h5"]


def test_torchrun_processes_share_the_lines_and_report_once(gpt2, tmp_path, torchrun):
    (tmp_path / "prompts.txt").write_text("\n".join(["<s>", *PROMPTS]))
    done = torchrun(
        "trace", "--prompts=prompts.txt", "--out=out", "--json", "--dictionaries", gpt2.dictionaries
    )
    results = json.loads(done.stdout)
    assert [r["status"] for r in results] == ["failed"] + ["traced"] * 5
    assert [text_of(tmp_path / r["path"]) for r in results[1:]] == PROMPTS
    assert done.returncode and done.stderr.count("could not be traced") == 1
    assert done.stderr.count("3/3") >= 2
