"""Forks a child that saves or trains, kills it at a random moment, and looks at what is left, many times."""

import os
import random
import signal
import time
import traceback
from itertools import cycle

import tiny

import attribution
import graphs
from dictionaries import Dictionaries
from dictionaries.training import loop


def killed(work, seconds):
    """False if the work was done before then."""
    if not (child := os.fork()):
        try:
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    time.sleep(seconds)
    os.kill(child, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL), "the child failed by itself"
    return code != 0


def timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def saves(tracer, folder):
    both, path = [tracer.trace(prompt, max_nodes=40) for prompt in ("the cat", "a dog")], folder / "g.h5"
    _, seconds = timed(lambda: both[0].save(path))
    while True:
        was_killed = killed(
            lambda: [graph.save(path) for graph in cycle(both)], random.uniform(0, 3 * seconds)
        )
        assert graphs.load(path).edges() in [graph.edges() for graph in both]
        yield was_killed


def training(tracer, folder):
    """Each run replaces the other seed's dictionaries, and goes on from where the last was killed."""
    loop.CHECKPOINT_SECONDS, out = 0, folder / "dicts"

    def train(seed):
        return attribution.train(
            tracer.dictionaries.model_name, out, **tiny.TRAINING, seed=seed, overwrite=True
        )

    manifests, seconds = zip(*(timed(lambda seed=seed: train(seed)) for seed in (0, 1)), strict=True)
    for seed in cycle((0, 1)):
        while killed(lambda seed=seed: train(seed), random.uniform(0, 1.3 * seconds[1])):
            # Between two renames, the old ones are in the run's own folder.
            left = out if out.exists() else folder / "dicts.partial" / "replaced"
            assert Dictionaries.load(left).manifest in manifests
            yield True
        assert Dictionaries.load(out).manifest == manifests[seed]


def kill_often(what, n_kills, dictionaries, folder):
    random.seed(0)
    trials = {"saves": saves, "training": training}[what](attribution.Tracer.load(dictionaries), folder)
    print(sum(next(trials) for _ in range(n_kills)), "kills")
