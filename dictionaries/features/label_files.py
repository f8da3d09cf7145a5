"""Which feature, and which label, each row of a user's table means."""

import re
import warnings
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dictionaries.corpus.text_files import read_lines
from dictionaries.features.store import FeatureGroup, FeatureId, FeatureKind, FeatureStore
from dictionaries.tables import MEGABYTES, Row, column_name, read_table

# The names of columns, as regular expressions.
_DESCRIPTION = "description|explanation"
_FEATURE = "(feature|feat|latent)(_?(id|idx|index|number|no))?"
_MAYBE_FEATURE = r".*(feat|latent).*|(unit|neuron)(_?(id|idx|index))?"
_SITE = "component|site|sublayer|submodule|hook(_?(name|point))?|sae(_id)?"

_MOST_LINES = 5_000_000
_NAME = re.compile(r"\s*L\d+:\w")
_OTHER_SITE = re.compile(
    r"(?<![a-z])(att|attn|attention|mlp|transcoders?|hook_[zqkv]|mid|neurons?)(?![a-z])", re.IGNORECASE
)
_SUBLAYER_WORDS = {
    FeatureKind.ATTENTION: r"(?<![a-z])(att|attn|attention|hook_z)(?![a-z])",
    FeatureKind.MLP: "mlp|transcoder",
}
_LABELLED = [kind for kind in FeatureKind if kind != FeatureKind.NEURON]
_RESIDUAL = re.compile(r"(?:(\d+)\.hook_)?resid_(pre|post)", re.IGNORECASE)
_SOURCE = re.compile(r"\d+-[a-z].*")  # of Neuronpedia's
_OTHER_FOLDERS = ("activations", "features")  # beside its `explanations`, with files of the same names
_SHAPE = "give each record a name (L5:f732) and a label, or a layer, a feature and a label"


def read_labels(path: Path, store: FeatureStore, taken: Container[FeatureId] = ()) -> dict[FeatureId, str]:
    """The labels in a file, or in a folder of Neuronpedia's batches, by the features that they name.

    An empty label is passed over, so that a half-filled sheet erases nothing. Several are all kept.
    Neuronpedia labels nearly every feature, so its rows leave alone those whose labels are `taken`.
    """
    labels: dict[FeatureId, dict[str, None]] = {}
    sources = _Sources(store)
    for file in _batches_in(path) if path.is_dir() else [path]:
        for row in _rows(file):
            try:
                if row.problem is not None:
                    raise ValueError(row.problem)
                if (label := _label(row)) and (feature := _feature(row, store.kinds, sources)):
                    labels.setdefault(feature, {})[label] = None
            except ValueError as error:
                raise ValueError(f"{file}, {row.unit} {row.number}: {error}") from None
    sources.report(path, len(labels))
    if not labels:
        raise ValueError(f"{path} has no labels: {_SHAPE}")
    if kept := {feature for feature in sources.named if feature in taken}:
        warnings.warn(
            f"{len(kept):,} features, such as {min(kept)}, keep the label that they had", stacklevel=3
        )
    return {feature: "; ".join(texts) for feature, texts in labels.items() if feature not in kept}


def _feature(row: Row, kinds: Sequence[FeatureKind], sources: "_Sources") -> FeatureId | None:
    """There is none if the row is of another of Neuronpedia's sources. `kinds` are the dictionaries'."""
    if _SOURCE.fullmatch(source := str(row.get("layer")).strip()):
        group = sources.group(str(row.get("model_?id") or "").strip(), source)
        if group is None:
            return None
        feature = FeatureId(*group, _number(row.get(_FEATURE if row.filled(_FEATURE) else "index")))
        sources.named.add(feature)
        return feature
    of_sublayers = [kind for kind in kinds if kind in _SUBLAYER_WORDS]
    return _of_sublayer(row, of_sublayers) if of_sublayers else _of_stream(row)


def _rows(path: Path) -> Iterator[Row]:
    rows = read_table(path, list(read_lines(path, MEGABYTES, _MOST_LINES)), _count_known, trim=True)
    if rows is None:
        raise ValueError(f"{path} has no header line such as name,label or layer,feature,label: add one")
    for row in rows:
        if row.cells and all(_NAME.match(key) for key, _ in row.cells):  # as in {"L5:f732": "a label"}
            yield from (replace(row, cells=[("name", name), ("label", text)]) for name, text in row.cells)
        else:
            yield row


def _count_known(columns: list[str]) -> int:
    labels = {name for name in columns if re.fullmatch(f"label|{_DESCRIPTION}|name", name)}
    features = {name for name in columns if re.fullmatch(f"{_FEATURE}|index|name", name)}
    return len(labels | features) if labels and features and labels | features != {"name"} else 0


def _label(row: Row) -> str:
    """From the column `label`; or if there is none, from a description; or else from a name in words."""
    columns = [column_name(column) for column, _ in row.cells]
    choices = ["label", _DESCRIPTION]
    if row.filled(f"{_FEATURE}|index") and not _given_name(row):
        choices.append("name")
    chosen = next((names for names in choices if any(re.fullmatch(names, name) for name in columns)), None)
    if chosen is None:
        raise ValueError(f"a field is missing: {_SHAPE}")
    label = row.get(chosen)
    if not isinstance(label, str | None):
        raise ValueError(f"the label {label!r} is not text: put it in quotes")
    return " ".join((label or "").split())


def _given_name(row: Row) -> str | None:
    name = row.get("name")
    return name.strip() if isinstance(name, str) and _NAME.match(name) else None


def _of_stream(row: Row) -> FeatureId:
    _check_site(row)
    name = _given_name(row)
    if name is None:
        return _numbered(row)
    named = FeatureId.parse(name, _LABELLED)
    number = str(row.get(_FEATURE)).strip()
    is_numbered = _NAME.match(number) or (number.isdecimal() and row.filled("layer"))
    if is_numbered and named.kind == FeatureKind.RESIDUAL and (other := _numbered(row)) != named:
        raise ValueError(
            f"the column 'name' says {named}, and {row.filled(_FEATURE)[0][0]!r} says {other}: remove one"
        )
    return named


def _of_sublayer(row: Row, kinds: Sequence[FeatureKind]) -> FeatureId:
    """A layer and a number name a feature only if there is one kind of sublayer, or the row says which."""
    if (name := _given_name(row)) is not None:
        return FeatureId.parse(name, _LABELLED)
    sites = " ".join(str(site) for _, site in row.filled(_SITE))
    if _RESIDUAL.search(sites):
        raise ValueError(
            "it is of the residual stream, and these dictionaries are of sublayers: leave it out"
        )
    if (feature := _numbered(row)).kind != FeatureKind.RESIDUAL:
        return feature
    stated = [kind for kind, words in _SUBLAYER_WORDS.items() if re.search(words, sites, re.IGNORECASE)]
    if len(chosen := stated or kinds) != 1:
        raise ValueError(
            "it could be of attention or of the MLP: add a column site, or write a name like L4:t732"
        )
    return feature._replace(kind=chosen[0])


def _numbered(row: Row) -> FeatureId:
    """Beside a column for the feature, `index` is the row's own number."""
    names = next((names for names in (_FEATURE, "index", "name") if row.filled(names)), None)
    if names is None:
        raise ValueError(f"a field is missing: {_SHAPE}")
    value = str(row.get(names)).strip()
    for column, other in row.filled(_MAYBE_FEATURE) if names == "index" else ():
        if str(other).isdecimal() and str(other) != value:
            raise ValueError(
                f"the columns 'index' and {column!r} could both number the feature: rename the right one to "
                "'feature'"
            )
    if (layer := row.get("layer")) is None or _NAME.match(value):
        return FeatureId.parse(value, _LABELLED)
    return FeatureId(FeatureKind.RESIDUAL, _layer(row, _number(layer)), _number(value))


def _check_site(row: Row) -> None:
    for column, site in row.filled(_SITE):
        if _OTHER_SITE.search(str(site)):
            raise ValueError(
                f"its {column} is {site!r}, and these dictionaries are of the residual stream: leave out the "
                "rows of other sites"
            )


def _layer(row: Row, given: int) -> int:
    """A block's output, `resid_post`, is the next layer here. A hook's name settles which block is meant."""
    for column, site in row.filled(_SITE):
        if (match := _RESIDUAL.search(str(site))) is not None:
            block = given if match[1] is None else int(match[1])
            layer = block + (match[2].lower() == "post")
            if given not in (block, layer):
                raise ValueError(f"the columns 'layer' and {column!r} name different layers: mend one")
            return layer
    for column, site in row.filled(_SITE):
        if re.search(r"layer_\d+[/_]width", str(site)):  # Gemma Scope's ids are alike at every site
            raise ValueError(
                f"its {column} does not say what the SAE reads: add a column site, such as resid_post"
            )
    return given


def _number(value: Any) -> int:
    # A spreadsheet or pandas may have written 732.0. "1.000" could be a thousand, so it is not guessed.
    if (match := re.fullmatch(r"(\d+)(?:[.,]00?)?", str(value).strip(), re.ASCII)) is None:
        raise ValueError(
            f"{value!r} is not a layer's or a feature's number: write plain digits, such as 1732"
        )
    return int(match[1])


def _batches_in(folder: Path) -> list[Path]:
    files = [file for file in folder.rglob("batch-*.jsonl*") if file.parent.name not in _OTHER_FOLDERS]
    if not files:
        raise FileNotFoundError(
            f"{folder} has no batch-N.jsonl.gz of Neuronpedia's explanations: give such a folder, or a file"
        )
    return sorted(files)


class _Sources:
    """Which of the dictionaries one of Neuronpedia's sources is, such as `gemma-2-2b/5-gemmascope-res-16k`.

    A source's number is that of a block, and need not be qktrace's layer. So it is never read as one.
    """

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
        """Says what was passed over or taken on trust. A file with nothing to import is refused."""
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
