"""A process that changes a graph's file as each line of its input says, and reports when that is saved."""

import json
import sys
from dataclasses import replace

from click.testing import CliRunner

import graphs
from attribution.cli import main


def command(*arguments):
    result = CliRunner().invoke(main, [*arguments, "--out", path])
    assert result.exit_code == 0, result.output


path = sys.argv[1]
stale = graphs.load(path)
print("ready", flush=True)
for line in sys.stdin:
    kind, node, text = json.loads(line)
    if kind == "note":
        graph = graphs.load(path)
        graph.annotate(notes={"": f"{graph.annotations.notes.get('', '')}\n{text}"}).save(path)
    elif kind == "label":
        stale.annotate(labels={node: f"{stale.annotations.labels.get(node, 'label')} | {text}"}).save(path)
    elif kind == "sweep":
        stale.with_sweep(replace(stale.sweeps[0], heads=[text])).save(path)
    elif kind == "group":
        command("group", path, "--set", f"{text}={node}")
    else:
        command("prune", path, "--max-edges", text)
    print("saved", flush=True)
