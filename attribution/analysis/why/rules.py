"""What a head's attention needs of the prompt, found by substitution and checked on new prompts."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice

import numpy as np
from torch import Tensor

from attribution.analysis.why.budget import Item, affordable
from attribution.interventions.substitutes import Substitutes
from attribution.interventions.variants import Changes, Variants
from graphs.schema.names import Triple
from graphs.schema.softmax import Floats
from graphs.schema.why import Check, Rule, Substitution

_EACH = 3  # substitutes of each sort at a position
_FIRST_ROUND = 0.45  # of the allowance
_MOVED = 0.85  # a position that leaves less than this of anything is tried further
_MATTERS = 0.75  # a token whose substitutes leave more than this, on average, does not matter
_FALLS = 0.5  # and one whose substitutes leave less than this, and never more than the next, has a rule
_FALLS_EACH_TIME = 0.6
_RETURNS = 0.25  # more is kept when all copies change alike than when one does
_MOST_GROUPS = 3
_SEARCHED = 8
_IMPLAUSIBLE = 2.0  # logits below the prompt's own token
_CHECKS = 4  # prompts of each sort


@dataclass
class Trials:
    """The share that each substitute left of some quantities: substitute x quantity."""

    like: dict[int, Floats] = field(default_factory=dict)  # by position, as is the next
    unlike: dict[int, Floats] = field(default_factory=dict)
    # The same, by the positions of a word's copies, when all of them get one substitute.
    all_like: dict[tuple[int, ...], Floats] = field(default_factory=dict)
    all_unlike: dict[tuple[int, ...], Floats] = field(default_factory=dict)

    def needed(self, column: int) -> dict[int, bool]:
        """For each position that was tried, whether its token matters, with those that do most first."""
        least = {p: min(table[p][:, column].mean() for table in (self.like, self.unlike)) for p in self.like}
        return {
            position: bool(least[position] < _MATTERS) for position in sorted(least, key=least.__getitem__)
        }

    def rules(self, column: int) -> list[Rule]:
        """Those of one quantity, by position. Keeping more than all does not make up for a fall."""
        like, unlike = (
            {position: kept[:, column].clip(max=1) for position, kept in table.items()}
            for table in (self.like, self.unlike)
        )
        matches = {}
        for alone, table in ((unlike, self.all_unlike), (like, self.all_like)):
            for group, kept in table.items():
                together = kept[:, column].clip(max=1).mean()
                needed = {p: alone[p].mean() for p in group if alone[p].mean() <= together - _RETURNS}
                if len(needed) > 1 and min(needed.values()) < _FALLS_EACH_TIME and together >= _FALLS:
                    matches[group] = Rule("match", list(needed), float(np.mean(list(needed.values()))))
        found = list(matches.values())
        matched = {position for rule in found for position in rule.positions}
        for p in sorted(like.keys() - matched):
            if like[p].mean() < _FALLS and unlike[p].mean() < _FALLS_EACH_TIME:
                found.append(Rule("exact", [p], float(like[p].mean())))
            elif unlike[p].mean() < _FALLS and unlike[p].max() < _FALLS_EACH_TIME:
                found.append(Rule("like", [p], float(unlike[p].mean())))
        return sorted(found, key=lambda rule: rule.positions)


class RuleFinder:
    """All looks share its runs. Its quantities are their attention, and last the question."""

    def __init__(
        self,
        variants: Variants,
        substitutes: Substitutes,
        looks: Sequence[Triple],
        share_kept: Callable[[Tensor], Tensor],
    ) -> None:
        """`share_kept` takes the question's values to the share of it that they leave."""
        self._variants = variants
        self._substitutes = substitutes
        self._token_ids: list[int] = variants.forward.tokens.tolist()
        self._looks = looks
        self._share_kept = share_kept
        self._used: dict[int, set[int]] = defaultdict(set)
        self.attention: Floats = variants.outcomes([{}], looks).attention[0].cpu().numpy()
        self.trials = Trials()

    def try_positions(self, positions: Sequence[int], allowance: float) -> None:
        """Tries the first of `positions` once, those that move anything again, and then repeated words."""
        cost = self._variants.cost
        trials = self.trials
        first = affordable(positions, lambda p: 2 * cost(p), _FIRST_ROUND * allowance)
        self._substitutes.prepare(first)
        self._try(first, range(1))
        allowance -= 2 * sum(map(cost, first))

        def least(position: int) -> float:
            return min(trials.like[position].min(), trials.unlike[position].min())

        groups = [group for group in self._copies(first) if min(map(least, group)) < _MOVED]
        groups = affordable(groups[:_MOST_GROUPS], lambda group: _EACH * cost(group[0]), allowance / 2)
        sorts = [(trials.all_like, g, self._alike(g, self._like(g[-1], fresh=False))[:2]) for g in groups]
        sorts += [(trials.all_unlike, g, self._alike(g, self._substitutes[g[-1]].unlike)[:1]) for g in groups]
        for (table, group, _), kept in zip(
            sorts, self._kept([changes for *_, changes in sorts]), strict=True
        ):
            if len(kept):
                table[group] = kept
            allowance -= len(kept) * cost(group[0])
        moved = [p for p in first if least(p) < _MOVED and 2 * (_EACH - 1) * cost(p) <= allowance]
        self._try(affordable(moved, lambda p: 2 * (_EACH - 1) * cost(p), allowance), range(1, _EACH))

    def check(self, column: int, allowance: float) -> Check:
        """The prompts that break a rule are those that fit, with one of the rules broken in turn."""
        look = self._looks[column]
        rules = self.trials.rules(column)
        fixed = {position for rule in rules if rule.kind != "like" for position in rule.positions}
        free = {p: self._plausible(p) for p in self.trials.like if p <= look.query and p not in fixed}
        free = {position: tokens for position, tokens in free.items() if tokens}
        start = min([*free, *fixed], default=look.query)
        one = 2 * self._variants.cost(start) * (look.head.layer + 1) / self._variants.forward.n_layers
        n = int(np.clip(allowance // one, 1, _CHECKS))
        fits = [{position: _nth(tokens, i) for position, tokens in free.items()} for i in range(n)]
        for rule in (rule for rule in rules if rule.kind == "match"):
            together = self._alike(rule.positions, self._like(rule.positions[-1], fresh=True))
            fits = [changes | dict(_nth(together or [{}], i)) for i, changes in enumerate(fits)]
        by_strength = islice(cycle(sorted(rules, key=lambda rule: rule.kept)), n)
        breaks = [fits[i] | self._breaking(column, rule, i, fits[i]) for i, rule in enumerate(by_strength)]
        for changes in (*fits, *breaks):
            self._note(changes)
        n_distinct = len({frozenset(changes.items()) for changes in fits})
        attention = self._variants.attention([*fits, *breaks], look).cpu().numpy()
        return Check(
            float(attention[:n].mean()),
            float(attention[n:].mean()) if rules else None,
            n_distinct,
            sorted(fits[0]),
        )

    def substitutions(self) -> list[Substitution]:
        found = []
        for position in sorted(self.trials.like):
            choices = self._substitutes[position]
            unlike = [token for token in choices.unlike if token in self._used[position]]
            like = sorted(self._used[position] - {*unlike, self._token_ids[position]})
            found.append(Substitution(position, like, unlike))
        return found

    def _like(self, position: int, fresh: bool) -> list[int]:
        """The rules take every other one of the best, and their check takes those in between."""
        like = self._substitutes[position].like
        return like[fresh::2] or like

    def _plausible(self, position: int) -> list[int]:
        """Fresh like tokens that the model could expect there. A word that the grammar fixes has none."""
        fit = self._substitutes[position].fit
        return [token for token in self._like(position, fresh=True)[:_SEARCHED] if fit[token] > -_IMPLAUSIBLE]

    def _try(self, positions: Sequence[int], ranks: range) -> None:
        sorts = [(self.trials.like, p, self._like(p, fresh=False)) for p in positions]
        sorts += [(self.trials.unlike, p, self._substitutes[p].unlike) for p in positions]
        found = self._kept([[{p: _nth(tokens, i)} for i in ranks] for _, p, tokens in sorts])
        for (table, position, _), kept in zip(sorts, found, strict=True):
            table[position] = np.vstack([table.get(position, kept[:0]), kept])

    def _kept(self, lists: Sequence[Sequence[Changes]]) -> list[Floats]:
        """For each list of variants, the share that each leaves of each quantity."""
        flat = [changes for variants in lists for changes in variants]
        for changes in flat:
            self._note(changes)
        outcomes = self._variants.outcomes(flat, self._looks)
        of_looks = outcomes.attention.cpu().numpy() / self.attention.clip(min=1e-30)
        kept = np.column_stack([of_looks, self._share_kept(outcomes.values).cpu().numpy()])
        return np.split(kept, np.cumsum([len(variants) for variants in lists], dtype=int))[:-1]

    def _note(self, changes: Changes) -> None:
        for position, token in changes.items():
            self._used[position].add(token)

    def _copies(self, positions: Sequence[int]) -> list[tuple[int, ...]]:
        """The positions of each word that stands at several of these."""
        by_word = defaultdict(list)
        for position in positions:
            by_word[self._substitutes.word(self._token_ids[position])].append(position)
        return [tuple(sorted(group)) for group in by_word.values() if len(group) > 1]

    def _alike(self, group: Sequence[int], tokens: Sequence[int]) -> list[Changes]:
        """Each of the tokens in place of all copies, if it has their spellings."""
        spelled = ({p: self._substitutes.spelled_as(t, self._token_ids[p]) for p in group} for t in tokens)
        found = ({p: token for p, token in changes.items() if token is not None} for changes in spelled)
        return [changes for changes in found if len(changes) == len(group)]

    def _breaking(self, column: int, rule: Rule, i: int, fitting: Changes) -> dict[int, int]:
        position = _nth(rule.positions, i)
        if self.trials.like[position][:, column].mean() >= _FALLS_EACH_TIME or rule.kind == "like":
            return {position: _nth(self._substitutes[position].unlike, _EACH + i)}
        like = self._like(position, fresh=True)
        taken = {self._substitutes.word(fitting[p]) for p in rule.positions if p in fitting}
        return {
            position: _nth([token for token in like if self._substitutes.word(token) not in taken] or like, i)
        }


def _nth(items: Sequence[Item], i: int) -> Item:
    """A tiny vocabulary may have fewer substitutes than are asked for."""
    return items[i % len(items)]
