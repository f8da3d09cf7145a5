"""One sequence's forward pass: its residuals, and the record of each block."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import normalize

from attribution.models.runner import Prefix, block_pass, run
from attribution.models.sublayers.block import Block, BlockPass
from attribution.models.transformer import Transformer


class ForwardPass:
    """Runs the tokens through the first `n_blocks` blocks, by default all.

    Without `keep_blocks` only the last block's record is held, and any other is run again when it is needed.
    With `past` the tokens continue that pass's. Tensors and the arguments called `rows` then cover the new
    positions alone. `streams` are the first residuals, from `x_0` on, if they are known or are not the
    tokens' own.
    """

    def __init__(
        self,
        transformer: Transformer,
        token_ids: Sequence[int],
        *,
        keep_blocks: bool = True,
        n_blocks: int | None = None,
        past: "ForwardPass | None" = None,
        streams: Sequence[Float[Tensor, "position d_model"]] = (),
    ) -> None:
        device = transformer.final_norm.weight.device
        start = 0 if past is None else past.span.stop
        self.transformer = transformer
        self.span: range = range(start, start + len(token_ids))
        self.tokens: Int[Tensor, "position"] = torch.tensor(token_ids, device=device)
        # From position 0, so with those of `past`.
        self.all_tokens: Tensor = self.tokens if past is None else torch.cat([past.all_tokens, self.tokens])
        # The first position that has components.
        self.first_position: int = (
            transformer.sink.first_position(token_ids) if past is None else past.first_position
        )
        # That of position 0 is unread.
        self.previous_tokens: Int[Tensor, "position"] = self.all_tokens.roll(1)[start:]
        self.positions = torch.arange(start, self.span.stop, device=device)
        self.residuals = list(streams) or [transformer.embed(self.tokens, self.positions)]  # not centred
        self.keeps_blocks = keep_blocks
        self._passes: dict[int, BlockPass] = {}
        self._probabilities: dict[int, Tensor] = {}
        run(
            transformer,
            self.residuals[-1],
            record=self._keep,
            prefix=None if past is None else past.prefix(start),
            first_layer=self.n_layers,
            stop_layer=n_blocks,
        )

    def _keep(self, layer: int, done: BlockPass) -> None:
        self.residuals.append(done.output)
        if self.keeps_blocks:
            self._passes[layer] = self._with_resting(layer, done)

    def _with_resting(self, layer: int, done: BlockPass) -> BlockPass:
        if self.first_position:
            return done
        return replace(done, attention=replace(done.attention, resting=self.transformer.sink.values[layer]))

    @property
    def n_layers(self) -> int:
        return len(self.residuals) - 1

    def block(self, layer: int) -> Block:
        return self.transformer.blocks[layer]

    def block_pass(self, layer: int) -> BlockPass:
        if layer not in self._passes:
            if not self.keeps_blocks:
                self._passes.clear()
            done = block_pass(self.transformer, layer, self.residuals[layer])
            self._passes[layer] = self._with_resting(layer, done)
        return self._passes[layer]

    def release(self) -> None:
        """Lets go of the blocks' records."""
        self.keeps_blocks = False
        self._passes.clear()

    def centre(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
        """Takes away the mean over d_model, if the model cannot see it."""
        return self.transformer.final_norm.centre(x)

    def stream(self, depth: int) -> Float[Tensor, "position d_model"]:
        """The residual stream at a depth, not centred."""
        layer, after_attention = divmod(depth, 2)
        x = self.residuals[layer]
        return x + self.block_pass(layer).attention.write if after_attention else x

    def sink_part(self, vector: Float[Tensor, "d_model"], depth: int, since: int | None = None) -> Tensor:
        """The part of a vector at position 0 that lies along BOS's stream, or along what is added `since`."""
        streams = self.transformer.sink.streams
        of_bos = normalize(self.centre(streams[depth] - (0 if since is None else streams[since])), dim=0)
        return (vector @ of_bos) * of_bos

    def probabilities(self, position: int) -> Float[Tensor, "vocabulary"]:
        """The distribution of the token after `position`."""
        if position not in self._probabilities:
            self._probabilities[position] = self.transformer.logits(self.residuals[-1][position]).softmax(-1)
        return self._probabilities[position]

    def score_rows(self, layer: int, rows: Int[Tensor, "n"]) -> Float[Tensor, "head n key"]:
        """Those queries' scores, before any soft cap, and -inf for the keys that they cannot see.

        They are cut from whole tiles, whose products round as the pass's did. One row's product would not.
        """
        attention = self.block(layer).attention
        scores = self.residuals[0].new_full((attention.n_heads, len(rows), self.span.stop), -torch.inf)
        for tile in attention.tiles(self.block_pass(layer).attention.heads):
            inside = ((rows >= tile.queries.start) & (rows < tile.queries.stop)).nonzero()[:, 0]
            if len(inside):
                in_tile = rows[inside] - tile.queries.start
                scores[:, inside, tile.keys] = tile.masked(tile.scores())[:, in_tile]
        return scores

    def pattern_rows(self, layer: int, rows: Int[Tensor, "n"]) -> Float[Tensor, "head n key"]:
        return self.block(layer).attention.scoring().softmax(self.score_rows(layer, rows))

    def prefix(self, length: int) -> Prefix:
        """Its first positions, for a changed run of the later ones."""
        return Prefix(length, lambda layer: self.block_pass(layer).attention.heads)
