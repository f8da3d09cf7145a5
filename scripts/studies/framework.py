"""The three results of "A Mathematical Framework for Transformer Circuits", on models that this trains.

    python -m scripts.studies.framework [--only 0|1|2]... [--out DIR]

The model with no layers reads real text: the language reference that comes with Python. The others read a
synthetic language, because real text would take hours to teach them anything on a CPU. It has filler words
that follow a random chain, names that recur after "by" and "to", phrases such as "keep ... in mind" and
"keep ... at bay", and stretches that are repeated. Nothing in it says which head should do what.
"""

import argparse
import random
import re
import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from tqdm import trange
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

import attribution
from attribution import AttentionOnlyConfig, Circuits
from scripts.studies.common import HOME

LENGTH, STRETCH = 48, 12
FILLERS, NAMES = [f"w{i}" for i in range(40)], [f"Name{i}" for i in range(24)]
PHRASES = {
    "keep": (("in", "mind"), ("at", "bay")),
    "put": (("in", "place"), ("at", "ease")),
    "stay": (("in", "touch"), ("at", "home")),
    "work": (("in", "vain"), ("at", "night")),
}
NOUNS = [noun for pairs in PHRASES.values() for _, noun in pairs]
PLACES = [f"place{i}" for i in range(8)]
WORDS = [*FILLERS, *NAMES, *PHRASES, *NOUNS, *PLACES, "in", "at", "by", "to"]
SUCCESSORS = {word: random.Random(word).sample(FILLERS, 24) for word in WORDS}
BOS = "<s>"

Writer = Callable[[random.Random], list[str]]  # gives one sequence, without BOS


def tokenizer_of(words: Sequence[str]) -> PreTrainedTokenizerFast:
    """Each word is one token, with a space before it."""
    vocabulary = [BOS, *(f"\N{LOWER ONE EIGHTH BLOCK}{word}" for word in words)]
    inner = Tokenizer(models.WordLevel({token: i for i, token in enumerate(vocabulary)}, unk_token=BOS))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return PreTrainedTokenizerFast(tokenizer_object=inner, bos_token=BOS)


def trained(
    name: str,
    config: Any,
    words: Sequence[str],
    write: Writer,
    steps: int,
    batch: int = 64,
    rate: float = 5e-3,
) -> Path:
    """Trains a model on sequences of one length, once, into the user's cache folder."""
    if (folder := HOME / name).exists():
        return folder
    torch.manual_seed(0)
    model, ids, generator = (
        AutoModelForCausalLM.from_config(config),
        {w: i for i, w in enumerate(words, 1)},
        random.Random(0),
    )
    optimiser = torch.optim.AdamW(model.parameters(), rate, betas=(0.9, 0.98), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, rate, total_steps=steps, pct_start=0.1, cycle_momentum=False
    )
    for _ in (bar := trange(steps, desc=f"Training {name}", mininterval=5)):
        tokens = torch.tensor([[0, *map(ids.__getitem__, write(generator))] for _ in range(batch)])
        loss = torch.nn.functional.cross_entropy(model(tokens[:, :-1]).logits.mT, tokens[:, 1:])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
    shutil.rmtree(partial := folder.with_name(f"{name}.partial"), ignore_errors=True)
    model.save_pretrained(partial)
    tokenizer_of(words).save_pretrained(partial)
    return partial.rename(folder)


def sentence(generator: random.Random) -> list[str]:
    words, names, verb = (
        [generator.choice(FILLERS)],
        generator.sample(NAMES, 2),
        generator.choice(list(PHRASES)),
    )
    while len(words) < LENGTH:
        if (draw := generator.random()) < 0.1:
            words += [generator.choice(["by", "to"]), generator.choice(names)]
        elif draw < 0.13:
            words.append(verb)
        elif draw < 0.21:
            word, noun = generator.choice(PHRASES[verb])
            words += [word, noun if verb in words else generator.choice(PLACES)]
        elif draw < 0.33 and len(words) > STRETCH:
            start = generator.randrange(len(words) - STRETCH)
            words += words[start : start + STRETCH]
        else:
            words.append(generator.choice(SUCCESSORS[words[-1]]))
    return words[:LENGTH]


def samples(count: int) -> list[str]:
    generator = random.Random(1)
    return [" ".join(sentence(generator)) for _ in range(count)]


def synthetic(layers: int, steps: int) -> Path:
    config = AttentionOnlyConfig(
        len(WORDS) + 1, num_hidden_layers=layers, head_dim=32, max_position_embeddings=LENGTH + 1
    )
    return trained(f"attention-only-{layers}", config, WORDS, sentence, steps, batch=32)


def report_orders(circuits: Circuits) -> None:
    found = circuits.order_losses(samples(200))
    gains = ", ".join(f"{before - after:.3f}" for before, after in pairwise([found.uniform, *found.by_order]))
    print(
        f"Loss {found.loss:.3f}, from {found.uniform:.3f} for a uniform guess. Orders 0, 1, ... explain "
        f"{gains}"
    )


def zero_layers(out: Path) -> None:
    text = re.findall(r"[a-z]+|[.,]", " ".join(topics.values()).lower())
    words = [word for word, _ in Counter(text).most_common(199)] + ["<other>"]
    ids = {word: i for i, word in enumerate(words, 1)}
    text = [word if word in ids else "<other>" for word in text]

    def stretch(generator: random.Random) -> list[str]:
        return text[(start := generator.randrange(len(text) - LENGTH)) : start + LENGTH]

    config = AttentionOnlyConfig(len(words) + 1, hidden_size=128, num_hidden_layers=0)
    circuits = Circuits.load(
        trained("attention-only-0", config, words, stretch, 1500, rate=1e-2), device="cpu", bos=True
    )
    counts = Counter(pairwise(text))
    rows = {
        word: {
            bigram.second[1:]: bigram.probability for bigram in circuits.bigrams(ids[word], top=len(ids) + 1)
        }
        for word in words
    }
    totals = Counter(text[:-1])
    common = [(np.log(n / totals[a]), np.log(rows[a][b])) for (a, b), n in counts.items() if n >= 5]
    entropy, loss = (
        -sum(n * np.log(p(a, b)) for (a, b), n in counts.items()) / (len(text) - 1)
        for p in (lambda a, b: counts[a, b] / totals[a], lambda a, b: rows[a][b])
    )
    print(
        f"On {len(text):,} words, the direct path's loss is {loss:.3f}, and the bigram table's own "
        f"{entropy:.3f}"
    )
    print(
        f"Over {len(common):,} bigrams seen 5 times or more, the log-probabilities correlate by "
        f"{np.corrcoef(np.array(common).T)[0, 1]:.3f}"
    )
    print(
        "After 'for':",
        ", ".join(
            f"{bigram.second!r} {bigram.probability:.2f}" for bigram in circuits.bigrams(" for", top=4)
        ),
    )


def one_layer(out: Path) -> None:
    circuits = Circuits.load(folder := synthetic(1, 2500), device="cpu", bos=True)
    report_orders(circuits)
    heads = circuits.heads(distance=8)
    print("Copying:", ", ".join(f"{row.head} {row.copying:+.2f}" for row in heads))
    print(f"The highest induction score is {max(row.induction for row in heads):.2f}")

    def strongest(source: str) -> tuple[str, attribution.SkipTrigrams]:
        found = {
            row.head: circuits.skip_trigrams(row.head, f" {source}", distance=8, each=3)[0] for row in heads
        }
        return max(found.items(), key=lambda item: item[1].destinations[0].value * item[1].outs[0].value)

    copied = [
        trigrams.outs[0].token == trigrams.source and trigrams.destinations[0].token in (" by", " to")
        for _, trigrams in map(strongest, NAMES)
    ]
    print(f"The strongest skip-trigram of {sum(copied)} of {len(NAMES)} names is 'name ... by|to name'")
    for source in (NAMES[0], *PHRASES):
        head, trigrams = strongest(source)
        print(
            f"  {head}: {source} ...",
            *("|".join(t.token.strip() for t in side) for side in (trigrams.destinations, trigrams.outs)),
        )
    copier = max(heads, key=lambda row: row.copying).head
    attribution.plot_eigenvalues(circuits.ov(copier, full=True)).figure.savefig(out / "copying.png")  # type: ignore[union-attr]

    model = AutoModelForCausalLM.from_pretrained(folder)

    @torch.no_grad()
    def chance(verb: str, word: str, noun: str) -> float:
        ids = [0, *(WORDS.index(each) + 1 for each in (FILLERS[0], verb, *FILLERS[1:8], word))]
        return float(model(torch.tensor([ids])).logits[0, -1].softmax(0)[WORDS.index(noun) + 1])

    cases = [(verb, a, b) for verb, pair in PHRASES.items() for a, b in (pair, pair[::-1])]
    right, crossed, plain = np.mean(
        [
            (chance(verb, *a), chance(verb, a[0], b[1]), chance(FILLERS[9], a[0], b[1]))
            for verb, a, b in cases
        ],
        axis=0,
    )
    print(
        f"Mean p('keep ... in mind') {right:.3f}; p('keep ... in bay') {crossed:.1e}; p('in bay') without "
        f"the verb {plain:.1e}"
    )


def two_layers(out: Path) -> None:
    circuits = Circuits.load(synthetic(2, 3000), device="cpu", bos=True)
    report_orders(circuits)
    heads = circuits.heads(distance=8)
    for row in heads:
        composed = (
            ""
            if row.composed_matching is None
            else f", matching through {row.composed_with} {row.composed_matching:+.2f}"
        )
        print(
            f"  {row.head}: induction {row.induction:.2f}, previous token {row.previous_token:.2f}, "
            f"copying {row.copying:+.2f}{composed}"
        )
    best = max(heads, key=lambda row: row.induction).head
    for kind in ("q", "k", "v"):
        scores = circuits.composition(kind, distance=8)
        print(
            f"{kind.upper()}-composition into {best}:",
            ", ".join(f"{s.source} {s.score:+.3f}" for s in scores if s.target == best),
        )
        attribution.plot_composition(scores).figure.savefig(out / f"{kind}-composition.png")  # type: ignore[union-attr]
    prompt = " ".join([*FILLERS[:16], *FILLERS[2:8]])
    found = circuits.score_paths(prompt, best, -1, 9)
    print(
        f"Its score {found.score:.1f} at attention {found.attention:.2f}:",
        ", ".join(f"{t.query} x {t.key} {t.value:+.1f}" for t in found.terms[:3]),
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", type=int, choices=range(3), action="append")
    parser.add_argument("--out", type=Path, default=HOME / "framework", help="where the figures go")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    for layers in options.only or range(3):
        print(f"\n{layers} layers", flush=True)
        (zero_layers, one_layer, two_layers)[layers](options.out)
    print(f"\nThe models are in {HOME}, and the figures in {options.out}")


if __name__ == "__main__":
    main()
