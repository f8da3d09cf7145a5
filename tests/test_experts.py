"""Mixtures of experts, against the router and the experts of transformers' own model."""

import pytest
import tiny
import torch
from patching import Patcher, logit_difference, rows
from write_oracle import child

import attribution
from attribution import Edit

pytestmark = pytest.mark.filterwarnings("ignore::graphs.schema.tasks.TaskWarning")

LAYER, POSITION = 1, 8


@pytest.fixture(params=tiny.MIXTURES)
def mixture(request, setups):
    return setups(request.param)


def close(expected):
    return pytest.approx(expected, abs=5e-5)


class Stock(Patcher):
    """One layer's router and experts, and what they were last given."""

    def __init__(self, folder, token_ids):
        super().__init__(folder)
        self.block = self.blocks[LAYER]
        mlp = child(self.block, "mlp", "block_sparse_moe")
        self.router, self.experts = child(mlp, "router", "gate"), mlp.experts
        self.norm = self.block.post_attention_layernorm
        with self.norm.register_forward_pre_hook(lambda _, given: setattr(self, "x", given[0][0])):
            self.of(token_ids[1:])
        self.logits, self.weights, self.chosen = self.router(self.norm(self.x))

    def write(self, expert, normed):
        """With the routing held, and without the expert's bias."""
        weights = self.weights * (self.chosen == expert)
        found = self.experts(normed, self.chosen, weights) * getattr(self.block, "residual_multiplier", 1)
        biases = getattr(self.experts, "down_proj_bias", None)
        return found if biases is None else found - weights.sum(1, keepdim=True) * biases[expert]


def chosen_expert(setup):
    stock = Stock(setup.model, setup.write_graph.token_ids)
    expert = int(stock.chosen[POSITION, 0])
    return stock, expert, f"L{LAYER}:e{expert}@{POSITION}"


def test_the_chosen_experts_are_the_nodes_with_their_weights_and_writes(mixture):
    stock, expert, name = chosen_expert(mixture)
    assert not {"mlp", "mlp_rest"} & {node.kind for node in mixture.write_graph.nodes()}
    vectors = mixture.writer.run(tiny.PROMPT).components(LAYER + 1, neurons=False)
    here = {own for own in vectors if own.startswith(f"L{LAYER}:e") and own.endswith(f"@{POSITION}")}
    assert here == {f"L{LAYER}:e{e}@{POSITION}" for e in stock.chosen[POSITION].tolist()}
    assert vectors[name].tolist() == close(stock.write(expert, stock.norm(stock.x))[POSITION].tolist())
    graph = mixture.writer.trace(tiny.PROMPT, target=name, max_nodes=20)
    assert graph.node(name).activation == close(float(stock.weights[POSITION, 0]))


def test_edges_into_an_expert_hold_the_routing(mixture):
    stock, expert, name = chosen_expert(mixture)
    graph = mixture.writer.trace(tiny.PROMPT, target=name, max_nodes=None, reading="decoder")
    vectors = mixture.writer.run(tiny.PROMPT).components(LAYER + 1)
    x = stock.x.clone().requires_grad_()
    denominator = (stock.x.square().mean(-1, keepdim=True) + stock.norm.variance_epsilon).sqrt()
    write = stock.write(expert, x / denominator * stock.norm.weight)[POSITION]
    reading = torch.autograd.grad(write @ write.detach(), x)[0][POSITION]
    edges = graph.edges(target=name, top=None)
    assert len(edges) > 20
    assert [e.weight for e in edges] == pytest.approx(
        [float(reading @ vectors[e.source].cpu()) for e in edges], rel=1e-4, abs=1e-5
    )


def test_an_expert_opens_into_its_own_neurons(mixture):
    graph = mixture.writer.trace(tiny.PROMPT, target=5, max_nodes=24)
    whole = next(node for node in graph.nodes() if node.kind == "expert")
    opened = mixture.writer.expand(graph, whole.name, top=3)
    here = [node for node in opened.nodes() if (node.layer, node.position) == (whole.layer, whole.position)]
    expert = int(whole.name.partition(":e")[2].partition("@")[0])
    rest = opened.node(whole.name.replace("@", "_rest@"))
    numbers = {
        node: int(node.name.partition(":n")[2].partition("@")[0]) for node in here if node.kind == "neuron"
    }
    neurons = [node for node, number in numbers.items() if number // tiny.EXPERT_WIDTH == expert]
    assert len(neurons) == 3 and rest.effect + sum(n.effect for n in neurons) == close(whole.effect)
    assert mixture.writer.verify(opened, ablations=0).passed
    assert {edge.target for edge in opened.edges(target=whole.name)} == {rest.name}


@pytest.mark.parametrize("basis", ["writes", "sources", "features"])
def test_a_routers_terms_add_up_to_the_margin_of_its_logits(mixture, basis):
    stock, expert, name = chosen_expert(mixture)
    run = mixture.tracer.run(tiny.PROMPT)
    logits = stock.logits[POSITION]
    _, weakest, best_other, *_ = logits.argsort(descending=True).tolist()
    choice = run.router(name, basis=basis)
    assert choice.rival == best_other and list(choice.weights) == [expert, weakest]
    assert sum(term.value for term in choice.terms) == close(float(logits[expert] - logits[best_other]))
    assert run.router(f"L{LAYER}:e{best_other}@{POSITION}", basis=basis).rival == weakest
    if basis == "writes":
        (term,) = (term for term in choice.terms if term.name == f"L0:token@{POSITION}")
        denominator = (stock.x[POSITION].square().mean() + stock.norm.variance_epsilon).sqrt()
        normed = run.tensor("residual", 0)[POSITION].cpu() / denominator * stock.norm.weight
        assert term.value == close(
            float(normed @ (stock.router.weight[expert] - stock.router.weight[best_other]))
        )


def test_steering_and_patching_an_expert_route_afresh_after_it(mixture):
    row = rows(1)[0]
    stock = Stock(mixture.model, [0, *row["counterfactual"]])
    expert = int(stock.chosen[POSITION, 0])
    donor = stock.write(expert, stock.norm(stock.x))
    stock = Stock(mixture.model, [0, *row["token_ids"]])
    own = stock.write(expert, stock.norm(stock.x))

    def fall(change):
        tokens = stock.embeddings(row["token_ids"])
        changed = stock.run(tokens, streams=lambda layer, x: x + change * (layer == LAYER + 1))[0]
        return float(logit_difference(row)(stock.run(tokens)[0] - changed))

    assert mixture.writer.patch([row], f"L{LAYER}:e{expert}").effect == close(fall(donor - own))
    graph = mixture.writer.trace(row["token_ids"], target=row["target"], against=row["against"], max_nodes=20)
    strongest = int(stock.chosen[POSITION, 0])
    edit = Edit(f"L{LAYER}:e{strongest}@{POSITION}")
    clean, steered = mixture.writer.steer(graph, edit, side="residual", scales=[1, 0], controls=1).runs
    at_last = (torch.arange(len(own)) == POSITION)[:, None]
    assert clean.logit - steered.logit == close(
        fall(-at_last.double() * stock.write(strongest, stock.norm(stock.x)))
    )


def test_a_sweep_of_an_experts_graph_reports_the_routing(mixture):
    stock, expert, name = chosen_expert(mixture)
    graph = mixture.writer.trace(tiny.PROMPT, target=name, max_nodes=20)
    sweep = mixture.writer.steer(graph, f"L0:token@{POSITION}", side="residual", scales=[1, -4], controls=1)
    tokens = stock.embeddings(graph.token_ids[1:])
    tokens[0, POSITION] *= -4
    with stock.router.register_forward_hook(lambda _, given, found: setattr(stock, "steered", found[0])):
        stock.run(tokens)
    for run, logits in zip(sweep.runs, (stock.logits[POSITION], stock.steered[POSITION]), strict=True):
        assert run.routing.chosen == logits.topk(2).indices.tolist()
        second = sorted(logit for other, logit in enumerate(logits.tolist()) if other != expert)[-2]
        assert run.routing.margin == close(float(logits[expert]) - second)
    assert sweep.runs[0].routing.control_margin == close(sweep.runs[0].routing.margin)


def test_integrated_gradients_close_though_the_twin_has_other_experts(mixture):
    row = rows(1)[0]
    runs = [
        mixture.writer.run(row[name]).tensor("router_weights") for name in ("token_ids", "counterfactual")
    ]
    assert ((runs[0] > 0) != (runs[1] > 0)).any()
    asked = {name: row[name] for name in ("target", "against", "counterfactual")}
    graph = mixture.writer.trace(row["token_ids"], **asked, estimate="integrated", steps=60, max_nodes=20)
    change = mixture.writer.patch([row], "embeddings").effect
    assert graph.provenance.embedding_effect == pytest.approx(change, rel=0.05)
    task = mixture.writer.task(rows(4), leading=0, sizes=[2], steps=60)
    assert task.embedding_effect == pytest.approx(task.change, rel=0.05, abs=0.01)


def test_an_expert_that_is_not_chosen_is_no_target(mixture):
    stock, *_ = chosen_expert(mixture)
    idle = int(stock.logits[POSITION].argmin())
    for unit in (f"e{idle}", f"n{idle * tiny.EXPERT_WIDTH}"):
        with pytest.raises(ValueError, match=f"ask why with qk --expert L1:e{idle}@8"):
            mixture.writer.trace(tiny.PROMPT, target=f"L{LAYER}:{unit}@{POSITION}")


def test_experts_that_are_not_chosen_cost_nothing():
    def operations(n_experts):
        config = tiny.EVERY["mixtral"](num_local_experts=n_experts, intermediate_size=256)
        model = tiny.AutoModelForCausalLM.from_config(config)
        tracer = attribution.Tracer.load(model=model, tokenizer=tiny.tokenizer())
        tracer.trace(tiny.PROMPT, target=5, max_nodes=10)
        with torch.profiler.profile(with_flops=True) as counter:
            tracer.trace(tiny.PROMPT, target=5, max_nodes=10)
        return sum(event.flops for event in counter.events() if event.name == "aten::mm")

    assert 0 < operations(32) < 1.2 * operations(2)


def test_the_command_explains_a_choice_and_refuses_what_is_none(qktrace, setups, gpt2, tmp_path):
    setup = setups("granitemoe")
    setup.write_graph.save(tmp_path / "moe.h5")
    _, expert, name = chosen_expert(setup)
    choice = qktrace(f"qk moe.h5 --expert {name} --json")
    assert sum(term["value"] for term in choice["terms"]) == pytest.approx(choice["margin"], abs=1e-4)
    text = qktrace(f"qk moe.h5 --expert {name} --top 2")
    assert f"chose expert {expert}" in text and choice["terms"][0]["name"] in text
    run = setup.writer.run(tiny.PROMPT)
    for asked, message in [
        ({"expert": "L1:e5@8"}, "experts 0-4"),
        ({"expert": "L1:n5@8"}, "not an expert"),
        ({"expert": "L1:e1@8", "versus": 1}, "no rival"),
        ({"expert": "L1:e1@8", "basis": "writes,sources"}, "give one"),
    ]:
        with pytest.raises(ValueError, match=message):
            run.router(**asked)
    with pytest.raises(ValueError, match="has no experts"):
        gpt2.writer.run(tiny.PROMPT).router("L1:e1@8")
