"""The measured directions of a corpus's tokens, on disk while dictionaries are trained."""

from pathlib import Path

import torch
from jaxtyping import Int
from safetensors.torch import save_file
from torch import Tensor

from dictionaries.corpus.cache import STORED, read_column
from dictionaries.language_model import LanguageModel
from dictionaries.progress import progress
from dictionaries.team import Team
from dictionaries.tokens.probe import Measured, Measurer, Probe
from graphs.io.atomic import replacing

_SHARD = 1024  # tokens


class TokenTable:
    """It grows in numbered stages, so that a resumed run measures its tokens in the same batches."""

    def __init__(self, model: LanguageModel, probe: Probe, folder: Path) -> None:
        self._model = model
        self._folder = folder
        self._measure = Measurer(model, probe)
        self._shards: list[Path] = []
        self.tokens = torch.empty(0, dtype=torch.long)
        self._places = torch.full((0, 2), -1)  # by token id: the shard, and the row in it

    def add(self, stage: int, tokens: Int[Tensor, "n"], team: Team, title: str) -> None:
        """The processes share out the tokens that no earlier stage has."""
        self.open(stage - 1)
        new = tokens.unique()
        new = new[~torch.isin(new, self.tokens)]
        shards = list(enumerate(new.split(_SHARD) if len(new) else ()))[team.rank :: team.size]
        mine = {self._path(stage, i): shard for i, shard in shards if not self._path(stage, i).exists()}
        with progress(title, sum(map(len, mine.values())), shown=team.leads) as bar:
            for path, shard in mine.items():
                measured = torch.cat([batch.to("cpu", STORED) for batch in self._measure.batches(shard)])
                with replacing(path) as partial:
                    save_file({"token": shard.clone(), "measured": measured}, partial)
                bar.update(len(shard))
        team.wait()
        self.open(stage)

    def open(self, last_stage: int) -> None:
        stages = (self._folder.glob(f"{stage}_*.safetensors") for stage in range(last_stage + 1))
        self._shards = [path for paths in stages for path in sorted(paths)]
        by_shard = [read_column(path, "token").clone() for path in self._shards]
        self.tokens = torch.cat([self.tokens[:0], *by_shard])
        self._places = torch.full((max(self.tokens.tolist(), default=0) + 2, 2), -1)
        for shard, tokens in enumerate(by_shard):
            self._places[tokens, 0] = shard
            self._places[tokens, 1] = torch.arange(len(tokens))

    def __call__(self, tokens: Int[Tensor, "token"]) -> Measured:
        """A token that is not in the table is measured now."""
        model = self._model
        shards, rows = self._places[tokens.cpu().clamp(max=len(self._places) - 1)].T
        found = torch.empty(
            len(tokens), 2, model.n_layers, model.d_model, dtype=model.dtype, device=model.device
        )
        for shard in shards.unique().tolist():
            chosen = (shards == shard).nonzero()[:, 0]
            if shard < 0:
                found[chosen] = self._measure(tokens[chosen])
            else:
                found[chosen] = read_column(self._shards[shard], "measured")[rows[chosen]].to(found)
        return found.sub_(found.mean(-1, keepdim=True)) if model.centred else found  # rounding moved the mean

    def _path(self, stage: int, shard: int) -> Path:
        return self._folder / f"{stage}_{shard:05}.safetensors"
