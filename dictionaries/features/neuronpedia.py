"""Which of the dictionaries one of Neuronpedia's sources is, such as `gemma-2-2b/5-gemmascope-res-16k`.

A source's number is that of a block, and need not be qktrace's layer. So it is never read as one.
"""

import re
import warnings
from collections import Counter
from pathlib import Path

from dictionaries.features.store import FeatureGroup, FeatureId, FeatureStore

SOURCE = re.compile(r"\d+-[a-z].*")
_OTHER_FOLDERS = ("activations", "features")  # beside `explanations`, with files of the same names


def batches_in(folder: Path) -> list[Path]:
    files = [file for file in folder.rglob("batch-*.jsonl*") if file.parent.name not in _OTHER_FOLDERS]
    if not files:
        raise FileNotFoundError(
            f"{folder} has no batch-N.jsonl.gz of Neuronpedia's explanations: give such a folder, or a file"
        )
    return sorted(files)


class NeuronpediaSources:
    """TokenPositions the rows of one import."""

    def __init__(self, store: FeatureStore) -> None:
        self._store = store
        self._groups: dict[str, FeatureGroup | None] = {}
        self._passed_over = Counter[str]()
        self.named: set[FeatureId] = set()  # the features that its rows are of

    def group(self, model: str | None, source: str) -> FeatureGroup | None:
        """Which of the dictionaries the source is, if it is among them."""
        if self._store.required:
            raise ValueError(
                f"{source!r} is a source of Neuronpedia's, and these dictionaries were trained by qktrace, "
                "so their features are others: import the labels into the published dictionaries"
            )
        full = f"{model}/{source}" if model else source
        if full not in self._groups:
            has_no_ids = not self._store.neuronpedia and self._store.unlisted_for is not None
            self._groups[full] = self._listed(full) if has_no_ids else self._by_their_ids(full)
        self._passed_over[full] += self._groups[full] is None
        return self._groups[full]

    def report(self, path: Path, n_labels: int) -> None:
        """SayFeatures what was passed over or taken on trust. A file with nothing to import is refused."""
        if others := +self._passed_over:
            theirs = next(iter(self._store.neuronpedia.values()), None)
            what = f"{others.total():,} labels of sources such as {min(others)}, which are not among these "
            what += "dictionaries" + (f" ({theirs} is)" if theirs else "")
            if not n_labels:
                raise ValueError(f"{path} has only {what}: give the labels of their own sources")
            warnings.warn(f"{path} has {what}. Those are passed over", stacklevel=3)
        guessed = [f"{full} as {group}" for full, group in self._groups.items() if group]
        if guessed and not self._store.neuronpedia:
            warnings.warn(
                f"these dictionaries do not say what they are on Neuronpedia, so sae_lens's directory has "
                f"placed the labels ({', '.join(guessed[:3])}): make sure that they are the same ones",
                stacklevel=3,
            )

    def _by_their_ids(self, full: str) -> FeatureGroup | None:
        ids = self._store.neuronpedia
        return next((group for group in ids if full in (ids[group], ids[group].partition("/")[2])), None)

    def _listed(self, full: str) -> FeatureGroup | None:
        from dictionaries.published import directory, hooks  # which import torch

        if "/" not in full:
            raise ValueError(f"the source {full!r} does not tell the model: keep Neuronpedia's field modelId")
        release, entry = directory.by_neuronpedia_id().get(full, ("", None))
        if entry is None or (site := entry.output) is None:
            return None
        if (group := FeatureGroup.of(site)) not in self._store.widths:
            return None
        # Nothing can be told from a model that is unnamed, or is named by its folder.
        if (model := self._store.unlisted_for) and not Path(model).is_dir():
            is_same = hooks.is_same_model(model, directory.model_of(release)[0])
            if not is_same or entry.width not in (None, self._store.widths[group]):
                return None
        if group in self._groups.values():
            other = next(name for name in self._groups if self._groups[name] == group)
            raise ValueError(f"{other} and {full} could both be meant for {site}: import one of them")
        return group
