"""Real runs of a prompt with some tokens changed, or with some heads patched from such a variant.

Each run starts at its first change, and takes the earlier keys and values from the prompt's own pass.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from attribution.engine.forward import ForwardPass
from attribution.engine.objective import Objective, value_on
from attribution.models.runner import ActivationEdit, Record, Stream, run
from attribution.models.sublayers.block import BlockPass
from attribution.models.sublayers.patterns import HeadInputs
from graphs.schema.names import Triple

Changes = Mapping[int, int]  # a variant's other tokens, by position

_FULL_BATCH = {"cpu": 96}  # tokens. A smaller batch waits for the weights, so it takes in later starts too
_FULL_ELSEWHERE = 4096


class Outcomes(NamedTuple):
    values: Float[Tensor, "variant"]  # of the objective
    attention: Float[Tensor, "variant look"]
    final: Float[Tensor, "variant d_model"]  # the last layer that was run, where the objective is read


@dataclass(frozen=True)
class Donor:
    """A variant's pass, from its first change on. Its keys and values cover every position."""

    start: int
    value: Float[Tensor, ""]
    z: Sequence[Float[Tensor, "1 position head d_head"]]
    heads: Sequence[HeadInputs]


@dataclass(frozen=True)
class _PatchRows(ActivationEdit):
    """Each row joins the batch at its first patched layer, since until then it would equal the clean pass."""

    patched: Bool[Tensor, "row layer head"]  # in order of that layer
    n_rows: Sequence[int]  # that have joined, by layer
    clean: Sequence[Stream]
    donor: Donor

    def stream(self, layer: int, x: Stream) -> Stream:
        return torch.cat(
            [x, self.clean[layer][self.donor.start :].expand(self.n_rows[layer] - len(x), -1, -1)]
        )

    def z(self, layer: int, z: Float[Tensor, "row n head d_head"]) -> Float[Tensor, "row n head d_head"]:
        return self.donor.z[layer].where(self.patched[: len(z), layer, None, :, None], z)


@dataclass(frozen=True)
class Variants:
    forward: ForwardPass
    objective: Objective
    batch_size: int  # how many copies of the whole prompt fit in memory at a time
    on_run: Callable[[float], object]  # is told the cost of each batch

    @property
    def n_blocks(self) -> int:
        """Those that the objective depends on."""
        return (self.objective.depth + 1) // 2

    def cost(self, start: int) -> int:
        """How many tokens a run from this position goes through."""
        return self.forward.span.stop - start

    def outcomes(self, variants: Sequence[Changes], looks: Sequence[Triple] = ()) -> Outcomes:
        stop = max([self.n_blocks, *(look.head.layer + 1 for look in looks)])
        x = self.forward.residuals[0]
        found = Outcomes(*(x.new_empty(len(variants), *rest) for rest in ((), [len(looks)], x.shape[1:])))
        position = self.objective.outputs[0].position
        for rows, start in self._batches(variants):
            stream, found.attention[rows], last = self._run(
                [variants[row] for row in rows], start, looks, stop
            )
            found.values[rows] = value_on(self.forward, self.objective, stream)
            found.final[rows] = last[:, max(position, start) - start]
        return found

    def attention(self, variants: Sequence[Changes], look: Triple) -> Float[Tensor, "variant"]:
        """One head's alone, for which the later blocks are not run."""
        found = self.forward.residuals[0].new_empty(len(variants))
        for rows, start in self._batches(variants):
            _, attention, _ = self._run([variants[row] for row in rows], start, [look], look.head.layer + 1)
            found[rows] = attention[:, 0]
        return found

    def donor(self, changes: Changes) -> Donor:
        start = min(changes)

        def record(_: int, done: BlockPass) -> tuple[Tensor, HeadInputs]:
            heads = done.attention.heads  # whose query may be a view of a tensor three times its size
            return done.attention.z, HeadInputs(heads.query.clone(), heads.key, heads.value)

        stream, _, records = self._through(self._tokens([changes], start), start, record)
        value = value_on(self.forward, self.objective, stream)[0]
        return Donor(start, value, [z for z, _ in records], [heads for _, heads in records])

    def patched(self, donor: Donor, heads: Bool[Tensor, "run layer head"]) -> Float[Tensor, "run"]:
        """The objective in real runs, in each of which some heads have the donor's output throughout."""
        firsts = heads.any(2).byte().argmax(1)
        found = self.forward.residuals[0].new_empty(len(heads))
        for rows in firsts.argsort(stable=True).split(self._most_rows(donor.start)):
            layers = firsts[rows].tolist()
            n_rows = [sum(first <= layer for first in layers) for layer in range(self.forward.n_layers + 1)]
            edit = _PatchRows(heads[rows], n_rows, self.forward.residuals, donor)
            x = self.forward.residuals[layers[0]][None, donor.start :]
            stream, *_ = self._through(x, donor.start, lambda *_: None, [edit], layers[0])
            found[rows] = value_on(self.forward, self.objective, stream)
        return found

    def _most_rows(self, start: int) -> int:
        """Every row holds the keys and values of the whole prompt, however late it starts."""
        return max(1, self.batch_size * min(3, self.forward.span.stop // self.cost(start)))

    def _batches(self, variants: Sequence[Changes]) -> Iterator[tuple[list[int], int]]:
        """Rows that start at about the same position, and the first of those."""
        full = _FULL_BATCH.get(self.forward.tokens.device.type, _FULL_ELSEWHERE)
        starts = [min(changes, default=self.forward.span.stop - 1) for changes in variants]
        rows: list[int] = []
        for row in sorted(range(len(variants)), key=starts.__getitem__):
            start = starts[rows[0] if rows else row]
            is_full = starts[row] > start and len(rows) * self.cost(start) >= full
            if is_full or len(rows) == self._most_rows(start):
                yield rows, start
                rows = []
            rows.append(row)
        if rows:
            yield rows, starts[rows[0]]

    def _tokens(self, variants: Sequence[Changes], start: int) -> Tensor:
        own = list(enumerate(self.forward.tokens.tolist()))[start:]
        return self.forward.tokens.new_tensor([[new.get(p, token) for p, token in own] for new in variants])

    def _run(
        self, variants: Sequence[Changes], start: int, looks: Sequence[Triple], stop: int
    ) -> tuple[Stream, Float[Tensor, "variant look"], Stream]:
        """The stream that the objective reads, the looks' attention, and the last stream."""
        attention = self.forward.residuals[0].new_empty(len(variants), len(looks))

        def record(layer: int, done: BlockPass) -> None:
            for column, look in enumerate(looks):
                if look.head.layer == layer:
                    heads = done.attention.heads
                    heads = heads if look.query >= start else self.forward.block_pass(layer).attention.heads
                    attention[:, column] = attention_row(self.forward, heads, look)[..., look.key]

        stream, last, _ = self._through(self._tokens(variants, start), start, record, stop=stop)
        return stream, attention, last

    def _through(
        self,
        inputs: Tensor,
        start: int,
        record: Callable[[int, BlockPass], Record],
        edits: Sequence[ActivationEdit] = (),
        first: int = 0,
        stop: int | None = None,
    ) -> tuple[Stream, Stream, list[Record]]:
        """The stream at the objective's depth if the run gets there, the last one, and the records."""
        read = []

        def watch(layer: int, done: BlockPass) -> Record:
            at = done.attention
            self.on_run(at.input.shape[:-1].numel() / self.forward.n_layers)
            if layer == self.objective.depth // 2:
                read.append(at.input + at.write if self.objective.depth % 2 else at.input)
            return record(layer, done)

        last, records = run(
            self.forward.transformer,
            inputs,
            edits,
            record=watch,
            prefix=self.forward.prefix(start),
            first_layer=first,
            stop_layer=self.n_blocks if stop is None else stop,
        )
        return next(iter(read), last), last, records


def attention_row(forward: ForwardPass, heads: HeadInputs, look: Triple) -> Float[Tensor, "... key"]:
    """The attention of the look's head and query to each key up to itself."""
    own = slice(look.head.number, look.head.number + 1)
    keys = heads.key[..., own, : look.query + 1, :]
    (tile,) = forward.block(look.head.layer).attention.tiles(
        HeadInputs(heads.query_at(look.query)[..., own, :, :], keys, keys), look.head.number
    )
    return torch.nn.functional.pad(tile.pattern()[..., 0, 0, :], (tile.keys.start, 0))
