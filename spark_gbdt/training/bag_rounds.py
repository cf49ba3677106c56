"""Grows the members of a bag in turns, as the rounds of one model.

Only the member whose turn it is has gradients and histograms. The others keep nothing but their margins.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from spark_gbdt.backends.bins import BinnedRows
from spark_gbdt.backends.devices import Backend
from spark_gbdt.collective.base import Collective
from spark_gbdt.ensemble.forest import TreeEnsemble
from spark_gbdt.training.binned_dataset import BinnedDataset
from spark_gbdt.training.members import plan_members, scale_leaves, split_checkpoint, take_turns
from spark_gbdt.training.resolve import FitPlan
from spark_gbdt.training.rounds import Rounds
from spark_gbdt.tree.collector import GrownTree
from spark_gbdt.tree.row_states import allocate_margin_state
from spark_gbdt.utils.arrays import Array, flush_subnormals


@dataclass
class _Member:
    plan: FitPlan
    binned: BinnedDataset  # the shared bins, with this member's margins and initial model
    finished_rounds: int  # with those of that model
    fold_margins: list[Array] = field(default_factory=list)  # of ordered boosting, once it has had a turn

    @property
    def evaluated(self) -> list[BinnedRows]:
        return self.binned.validation if self.binned.dataset.validation_rows else self.binned.blocks


class BagRounds:
    """The `RoundSource` of a bag. Each member boosts on its own margins, and the model's are their mean."""

    def __init__(
        self, binned: BinnedDataset, plan: FitPlan, base_margins: np.ndarray, backend: Backend, collective: Collective
    ) -> None:
        """The blocks of a resumed bag have all members' margins side by side."""
        self._base_margins, self._backend, self._collective = base_margins, backend, collective
        self._replayed, plans, initial = binned.replayed, plan_members(plan), binned.initial
        self._owners = take_turns(plans).tolist()
        self._earlier = initial.forest.rounds - plan.resumed if initial else 0
        self._members = []
        for number, model in enumerate(split_checkpoint(initial, plan) if initial else [None] * len(plans)):
            first = number * len(base_margins) if plan.resumed else 0
            blocks, validation = (
                [self._with_own_margins(block, first) for block in part] for part in (binned.blocks, binned.validation)
            )
            own = replace(binned, blocks=blocks, validation=validation, initial=model, replayed=binned.replayed.copy())
            self._members.append(_Member(plans[number], own, model.forest.rounds if model else 0))
        self._turn: tuple[_Member, Rounds] | None = None
        self._others: list[Array] = []  # by evaluated block: the float64 sum of the margins of the members that wait
        measured = self._members[0].evaluated if plan.metrics else []
        self.evaluated = [
            allocate_margin_state(replace(block, margins=None), base_margins, backend, False) for block in measured
        ]
        self.is_resumable = True

    def replay(self) -> None:
        """Replay each member's initial model if the boosting is ordered, and give the model its first margins."""
        for member in self._members:
            if member.binned.initial and member.plan.settings.boosting_type == "ordered":
                self._begin_turn(member).replay()
            member.binned.replayed.clear()
        self._replayed.clear()
        self._end_turn()
        self._sum_others(self._members[0])
        self._average(self._members[0])

    def fit(self, finished_rounds: int) -> list[GrownTree]:
        """Grow a round of the member whose turn it is."""
        member = self._members[self._owners[finished_rounds - self._earlier]]
        rounds = self._turn[1] if self._turn and self._turn[0] is member else self._begin_turn(member)
        trees = rounds.fit(member.finished_rounds)
        member.finished_rounds += 1
        self._average(member)
        return trees

    def weigh(self, grown: TreeEnsemble) -> TreeEnsemble:
        """Divide the leaves by the number of members. Only a result that is too small for float32 cannot be undone."""
        weighed = scale_leaves(grown, 1 / len(self._members))
        self.is_resumable &= np.count_nonzero(weighed.values) == np.count_nonzero(flush_subnormals(grown.values))
        return weighed

    def _with_own_margins(self, block: BinnedRows, first: int) -> BinnedRows:
        """Return the block with new margins: a copy of its own from column `first`, or else the base margins."""
        base_margins = self._base_margins
        margins = allocate_margin_state(block, base_margins, self._backend, False).margins
        if block.margins is not None:
            margins = margins[first : first + len(base_margins)].copy()
        return replace(block, margins=margins.T)

    def _begin_turn(self, member: _Member) -> Rounds:
        self._end_turn()
        rounds = Rounds(member.binned, member.plan, self._base_margins, self._backend, self._collective)
        for margins, kept in zip(rounds.fold_margins, member.fold_margins, strict=False):
            margins[:] = kept
        self._turn, member.fold_margins = (member, rounds), rounds.fold_margins
        self._sum_others(member)
        return rounds

    def _end_turn(self) -> None:
        """Free the working memory of the last turn, once the device is done with it."""
        self._backend.finish_phase()
        self._turn = None

    def _sum_others(self, member: _Member) -> None:
        self._others = [self._backend.xp.zeros(state.margins.shape, np.float64) for state in self.evaluated]
        for other in self._members:
            if other is not member:
                self._others = self._add_margins(other)

    def _add_margins(self, member: _Member) -> list[Array]:
        """Return the sums of the other members' margins plus this one's."""
        return [
            total + flush_subnormals(block.margins.T).astype(np.float64)
            for total, block in zip(self._others, member.evaluated, strict=False)
            if block.margins is not None
        ]

    def _average(self, member: _Member) -> None:
        for state, total in zip(self.evaluated, self._add_margins(member), strict=True):
            state.margins[:] = flush_subnormals(total * (1 / len(self._members)))
