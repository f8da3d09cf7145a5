"""The runner's edits, prefixes and batches, against plain hooks on Hugging Face's own model."""

from dataclasses import dataclass, replace

import pytest
import tiny
import torch
from oracle import stock_model

from attribution.models.loading import load_model
from attribution.models.runner import ActivationEdit, KVCache, Prefix, run
from attribution.models.sublayers.feedforward import MlpPass

N = 9
CLOSE = {"rtol": 1e-4, "atol": 1e-4}  # transformers takes some norms and softmaxes in float32


@pytest.fixture
def models(family):
    ours = load_model(family.model, dtype="float64", device="cpu").transformer
    return ours, stock_model(family.model, "eager")


def prompts(count):
    """None of them starts with BOS."""
    return torch.randint(1, tiny.VOCABULARY, (count, N), generator=torch.Generator().manual_seed(0))


def keep_heads(layer, done):
    return done.attention.heads


def test_many_substitutions_share_a_prefix_that_has_no_bos(models):
    ours, theirs = models
    original = prompts(1)[0]
    substituted = original.repeat(200, 1)
    substituted[:, 4] = torch.arange(200)
    prefix = Prefix(4, run(ours, original, record=keep_heads).records.__getitem__)
    expected = theirs(substituted).logits[:, 4:]
    torch.testing.assert_close(
        ours.logits(run(ours, substituted[:, 4:], prefix=prefix).output), expected, **CLOSE
    )
    last = run(ours, substituted[:, 4:], prefix=prefix, only_last=True).output
    torch.testing.assert_close(ours.logits(last), expected[:, -1:], **CLOSE)


def test_a_run_can_be_cut_by_layers_and_by_positions(models):
    ours, _ = models
    tokens = prompts(3)
    whole = run(ours, tokens).output
    torch.testing.assert_close(run(ours, run(ours, tokens, stop_layer=1).output, first_layer=1).output, whole)
    cache = KVCache(N)
    pieces = [run(ours, piece, prefix=cache, length=N).output for piece in tokens.split([4, 1, 4], dim=1)]
    torch.testing.assert_close(torch.cat(pieces, dim=1), whole)


@dataclass
class OneInput(ActivationEdit):
    side: str
    donor: torch.Tensor

    def head_input(self, layer, side, x):
        is_chosen = (torch.arange(tiny.N_HEADS) == 2)[:, None]
        return self.donor[..., None, :].where(is_chosen, x) if (layer, side) == (1, self.side) else x


@pytest.mark.parametrize("side", ["query", "key", "value"])
def test_one_heads_input_is_edited_and_no_other(models, side):
    ours, _ = models
    prompt, donor = prompts(2)
    edit = OneInput(side, run(ours, donor, stop_layer=1).output)
    clean, other, edited = (
        run(ours, tokens, edits, record=keep_heads).records[1]
        for tokens, edits in ((prompt, []), (donor, []), (prompt, [edit]))
    )
    for name in ("query", "key", "value"):
        expected = getattr(clean, name).clone()
        if name == side:
            expected[2] = getattr(other, name)[2]
        torch.testing.assert_close(getattr(edited, name), expected)


class EdgeMasks(ActivationEdit):
    """Each reader gets each earlier write from the run or from the twin, by a mask of its own."""

    def __init__(self, masks, twin):
        self.masks = masks  # reader's layer x input x head x writer's depth
        self.twin = twin
        self.changes = []

    def stream(self, layer, x):
        if layer == 0:
            self.changes.append(self.twin[0] - x)
        return self.read(layer, 0, x)[..., 0, :] if layer == tiny.N_LAYERS else x

    def write(self, depth, at, write):
        self.changes.append(self.twin[depth] - write)
        return write

    def head_input(self, layer, side, x):
        return self.read(layer, ["query", "key", "value"].index(side), x[..., 0, :])

    def mlp_input(self, layer, x):
        return self.read(layer, 3, x)[..., 0, :]

    def read(self, layer, side, x):
        cut = 1 - self.masks[layer, side, :, : len(self.changes)]
        return x[..., None, :] + torch.einsum("hw,w...d->...hd", cut, torch.stack(self.changes))


def test_masks_on_edges_reach_both_prompts_and_have_true_gradients(gpt2):
    ours = load_model(gpt2.model, dtype="float64", device="cpu").transformer
    prompt, twin = prompts(2)
    writes = run(ours, twin, record=lambda _, done: (done.attention.write, done.mlp.write)).records
    donor = [run(ours, twin, stop_layer=0).output, *(write for pair in writes for write in pair)]

    def logits(masks):
        return ours.logits(run(ours, prompt, [EdgeMasks(masks, donor)]).output[-1])

    ones = torch.ones(tiny.N_LAYERS + 1, 4, tiny.N_HEADS, len(donor), dtype=torch.float64)
    expected = stock_model(gpt2.model, "eager")(torch.stack([prompt, twin])).logits[:, -1]
    torch.testing.assert_close(torch.stack([logits(ones), logits(0 * ones)]), expected)
    halves = (ones / 2).requires_grad_()
    assert torch.autograd.gradcheck(lambda masks: logits(masks)[5], halves, fast_mode=True)
    assert torch.autograd.grad(logits(halves)[5], halves)[0][1, 0, 2, 1] != 0


class Routed:
    """Sends each position to one of two MLPs, and computes only that one."""

    def __init__(self, experts):
        self.experts = experts

    def forward(self, x):
        write = torch.empty_like(x)
        for expert, rows in zip(self.experts, (x[..., 0] > 0, x[..., 0] <= 0), strict=True):
            write[rows] = expert.forward(x[rows]).write
        return MlpPass(x, (), write, write)


def test_a_sublayer_may_route(gpt2):
    ours = load_model(gpt2.model, dtype="float64", device="cpu").transformer
    experts = [ours.blocks[layer].mlp for layer in (0, 1)]
    routed = replace(ours, blocks=ours.blocks.converted(lambda _, block: replace(block, mlp=Routed(experts))))

    theirs = stock_model(gpt2.model, "eager")
    blocks = theirs.transformer.h
    modules = [(block.ln_2.forward, block.mlp.forward) for block in blocks[:2]]
    read = []

    def route(module, inputs, output):
        first, second = (mlp(norm(read[-1])) for norm, mlp in modules)
        return first.where(read[-1][..., :1] > 0, second)

    for block in blocks:
        block.ln_2.register_forward_pre_hook(lambda module, inputs: read.append(inputs[0]))
        block.mlp.register_forward_hook(route)
    tokens = prompts(5)
    torch.testing.assert_close(routed.logits(run(routed, tokens).output), theirs(tokens).logits)
