"""Taking token features out of a run's residuals, so that its dictionaries learn only the rest."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from dictionaries.corpus.cache import STORED, WHOLE_LAST, ResidualCache, has_rests, token_bytes
from dictionaries.corpus.sampling import read_size
from dictionaries.language_model import LanguageModel
from dictionaries.layers import centre
from dictionaries.manifest import TOKENS_FILE
from dictionaries.progress import progress
from dictionaries.team import Team
from dictionaries.tokens.calibrating import calibrate
from dictionaries.tokens.calibration import Calibration
from dictionaries.tokens.features import TokenFeatures
from dictionaries.tokens.probe import Probe
from dictionaries.tokens.table import TokenTable
from dictionaries.training.classes import train_classes
from graphs.io.atomic import replacing

_CALIBRATION_ROWS = 8192
_CALIBRATION_BYTES = 2**28  # as the residuals are stored


class TokenWork:
    """The token features of one run. With `source` they are that folder's, and otherwise they are new."""

    def __init__(self, model: LanguageModel, folder: Path, team: Team, source: Path | None = None) -> None:
        self._model = model
        self._team = team
        self.file = (source or folder) / TOKENS_FILE
        self._probe = Probe.of(model) if source is None else self._load().probe
        self.table = TokenTable(model, self._probe, folder / "tokens")

    def features(self) -> TokenFeatures:
        return TokenFeatures(self._model, self._load(), True, self.table)

    def subtract(self, stage: int, shards: Sequence[Path], seed: int) -> None:
        """Replaces each shard's residuals by their rests. The first stage also calibrates."""
        team = self._team
        cache = ResidualCache(shards)
        places = cache.places()
        self.table.add(stage, torch.cat([places.token, places.previous]), team, "Measuring tokens")
        if team.leads and not self.file.exists():
            self._calibrate(cache, seed).save(self.file)
        team.wait()
        features = self.features()
        mine = [shard for shard in shards[team.rank :: team.size] if not has_rests(shard)]
        with progress("Fitting token features", len(ResidualCache(mine)), shown=team.leads) as bar:
            for shard in mine:
                bar.update(_subtract(features, shard))
        team.wait()

    def _load(self) -> Calibration:
        return Calibration.load(self.file, "restore it, or train again")

    def _calibrate(self, cache: ResidualCache, seed: int) -> Calibration:
        """On the corpus's first sequences."""
        model = self._model
        places = cache.places()
        length = int(places.position.max())
        wanted = min(_CALIBRATION_ROWS, _CALIBRATION_BYTES // token_bytes(model))
        rows = torch.arange(min(len(cache), max(wanted // length, 4) * length))
        stored = cache.read(range(1, model.n_layers + 1), rows).transpose(0, 1)
        found = calibrate(model, self._probe, self.table, places[rows], stored.to(model.device, model.dtype))
        features = TokenFeatures(model, found, True, self.table)
        return replace(found, classes=train_classes(features, self.table.tokens, seed))


def _subtract(features: TokenFeatures, shard: Path) -> int:
    model = features.model
    columns = {name: column.clone() for name, column in load_file(shard).items()}
    columns[WHOLE_LAST] = columns[f"x_{model.n_layers}"].clone()
    places = ResidualCache([shard]).places()
    for start in range(0, len(places), size := read_size(1)):
        rows = features.at(places[start : start + size])
        for layer in range(1, model.n_layers + 1):
            stored = columns[f"x_{layer}"][start : start + size]
            x = stored.to(model.device, model.dtype)
            rest = x - rows.fit(layer, x).total
            stored.copy_((centre(rest) if model.centred else rest).to(STORED))
    with replacing(shard) as partial:
        save_file(columns, partial)
    return len(places)
