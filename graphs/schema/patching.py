"""What activation patching or path patching found. docs/method.md defines each figure."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from graphs.schema.frames import Records, as_html, frame
from graphs.schema.tasks import Place

if TYPE_CHECKING:
    import pandas

Donor = Literal["twin", "mean", "zero"]
Each = Literal["heads", "attention", "mlps", "stream"]
EACH_PLACE = "each"  # as the place of a sweep


@dataclass(frozen=True)
class PatchedPrompt:
    line: int
    metric: float  # on the prompt
    donor: float | None  # on its twin, or on the mean residual
    patched: float | None  # these two are `None` in a sweep, whose patches each have their own
    effect: float | None


@dataclass(frozen=True)
class SweptPatch:
    """One patch of a sweep."""

    name: str  # of what is swept, as a source or a receiver is named
    layer: int
    head: int | None
    place: str | None
    effect: float
    standard_error: float | None
    share: float | None  # of the gap between the prompts and their donors
    share_error: float | None
    effects: list[float | None]  # one for each prompt, and `None` for those that lack the place


@dataclass(frozen=True, repr=False)
class Patching:
    """Get one from `Tracer.patch`. An effect is the fall in the metric, or with `restore` its rise."""

    metric: str  # that of the first prompt, in words
    sources: list[str]
    receivers: list[str]
    sides: list[str]  # these two are as they were asked for
    at: list[str]
    donor: Donor
    restore: bool  # the twins were run, and the prompts were the donors
    each: Each | None
    gap: float | None  # the mean of the metric less the donor's
    gap_error: float | None
    effect: float | None  # these four are `None` in a sweep
    standard_error: float | None
    share: float | None
    share_error: float | None
    prompts: Records[PatchedPrompt]
    sweep: Records[SweptPatch]
    places: list[Place]  # that a sweep goes through
    skipped: dict[int, str]  # by line, why a row could not be used
    unit: str  # what a line is: a line, a record or an item
    warnings: list[str]

    def __repr__(self) -> str:
        found = f"{len(self.sweep):,} patches" if self.effect is None else f"effect {self.effect:+.3g}"
        error = "" if self.standard_error is None else f" +- {self.standard_error:.2g}"
        return f"<Patching of {len(self.prompts):,} prompts: {found}{error}>"

    def leading(self, top: int | None = 10) -> Records[SweptPatch]:
        """A sweep's patches, by the size of their effects."""
        return Records(sorted(self.sweep, key=lambda patch: -abs(patch.effect))[:top], SweptPatch)

    def to_pandas(self) -> "pandas.DataFrame":
        """A row for each prompt, and in a sweep for each patch of each. `sweep.to_pandas` gives the means."""
        return frame(self.rows())

    def rows(self) -> Iterator[dict[str, Any]]:
        """Those of `to_pandas`, as dicts."""
        if not self.sweep:
            yield from map(vars, self.prompts)
        for patch in self.sweep:
            which = {"name": patch.name, "layer": patch.layer, "head": patch.head, "place": patch.place}
            for prompt, effect in zip(self.prompts, patch.effects, strict=True):
                if effect is not None:
                    yield (
                        which
                        | vars(prompt)
                        | {"patched": patched_value(prompt, effect, self.restore), "effect": effect}
                    )

    def _repr_html_(self) -> str:
        if self.sweep:
            return as_html(self.leading().to_pandas().drop(columns="effects"))
        means = {name: getattr(self, name) for name in ("effect", "standard_error", "share", "share_error")}
        return as_html(frame([means])) + self.prompts._repr_html_()


def latest(patchings: Iterable[Patching]) -> list[Patching]:
    """The last of those that patch the same things in the same way."""
    by_request = {
        str([one.sources, one.receivers, one.sides, one.at, one.donor, one.restore, one.each]): one
        for one in patchings
    }
    return list(by_request.values())


def patched_value(prompt: PatchedPrompt, effect: float, restore: bool) -> float:
    return (prompt.donor or 0.0) + effect if restore else prompt.metric - effect
