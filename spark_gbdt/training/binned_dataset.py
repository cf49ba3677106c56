"""Turns a dataset into the blocks of bins that trees grow on: derived features, then bin cuts, then binning."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from spark_gbdt.backends.bins import BinLayout, BinnedRows
from spark_gbdt.backends.devices import Backend
from spark_gbdt.binning.binner import MemoryBudget, bin_dense_batches, bin_sparse_batches
from spark_gbdt.binning.layout import lay_out
from spark_gbdt.binning.missing_as_zero import choose_features, fill_missing
from spark_gbdt.binning.sketch import find_cuts
from spark_gbdt.binning.sparse_cuts import count_values
from spark_gbdt.collective.base import Collective
from spark_gbdt.dataset.batches import EncodedRows
from spark_gbdt.dataset.load import Dataset
from spark_gbdt.dataset.row_keys import add_keys
from spark_gbdt.ensemble.contents import ModelContents
from spark_gbdt.ensemble.rewriting import remap_to_schema
from spark_gbdt.features.formulas.formula import Formula
from spark_gbdt.features.target_statistics import Statistic, TargetStatisticEncoder
from spark_gbdt.objectives.labels import without_offset
from spark_gbdt.params.settings import Settings
from spark_gbdt.statistics.builder import add_statistics, may_have_statistics
from spark_gbdt.statistics.copies.groups import find_relatives
from spark_gbdt.statistics.formula_columns import insert_formulas
from spark_gbdt.statistics.seen_rows import encode_seen_rows
from spark_gbdt.training.holdout import Holdout
from spark_gbdt.training.initial_model import add_initial_margins
from spark_gbdt.training.members import estimate_waiting_bytes, list_starts, plan_members
from spark_gbdt.training.progress.summary import Phases
from spark_gbdt.training.resolve import FitPlan
from spark_gbdt.tree.row_states import estimate_boosting_bytes
from spark_gbdt.tree.sampling import count_selected_row_bytes
from spark_gbdt.utils.arrays import Array
from spark_gbdt.utils.memory import SpillFolder


@dataclass(frozen=True)
class SketchedDataset:
    """One worker's rows with their derived features and the layout of their bins, ready to be binned."""

    dataset: Dataset
    layout: BinLayout  # on the host
    initial: ModelContents | None  # the model to continue, remapped to this dataset's schema
    replayed: list[EncodedRows]  # the training rows with that model's features, if ordered boosting must replay it
    is_ordered: bool
    holdout: Holdout | None  # present if some fit is to choose its settings by trials

    def with_rows(self, dataset: Dataset, backend: Backend) -> "SketchedDataset":
        """Return the same for a dataset whose training and validation batches are parts of these training batches."""
        if not self.is_ordered:
            return replace(self, dataset=dataset)
        with dataset.open_reader(backend) as reader:
            return replace(
                self,
                dataset=dataset,
                replayed=_start_from([self.initial] if self.initial else [], dataset, True, reader),
            )


@dataclass(frozen=True)
class BinnedDataset:
    """One worker's binned training and validation rows, with the layout of their bins."""

    dataset: Dataset  # binning has emptied its batch lists
    layout: BinLayout  # on the host
    device_layout: BinLayout  # the same layout on the back end's device
    blocks: list[BinnedRows]  # the training rows
    validation: list[BinnedRows]
    initial: ModelContents | None  # the model to continue, remapped to this dataset's schema
    replayed: list[EncodedRows]  # the unbinned training rows, if ordered boosting must replay `initial`

    def view_for(self, plan: FitPlan, is_last: bool, backend: Backend) -> "BinnedDataset":
        """Return a view for one fit, as if the rows had been binned for its plan alone.

        A fit changes its margins in place, so every fit but the last gets copies of them.
        """

        def view_block(block: BinnedRows, is_validation: bool) -> BinnedRows:
            if not (is_validation or keeps_keys(plan)):
                block = replace(block, keys=backend.xp.empty(0, np.uint64))
            if plan.settings.colsample_by_tree == 1:
                block = replace(block, selected=backend.xp.empty(0, np.uint8))
            return block if is_last or block.margins is None else replace(block, margins=block.margins.copy(order="F"))

        return replace(
            self,
            blocks=[view_block(block, False) for block in self.blocks],
            validation=[view_block(block, True) for block in self.validation],
            replayed=self.replayed if is_last else self.replayed.copy(),
        )


def orders_rows(plan: FitPlan) -> bool:
    """Tell whether the fit needs row keys to sample, to order or to hold out its training rows."""
    holds_out = plan.is_automatic or seeks_formulas(plan)
    return holds_out or plan.settings.randomizes_rows or plan.objective.task == "ranking"


def seeks_formulas(plan: FitPlan) -> bool:
    """Tell whether the fit searches for formulas. One that starts from a model or a checkpoint has those of that."""
    return plan.settings.derive_features and plan.initial is None


def keeps_keys(plan: FitPlan) -> bool:
    """Tell whether the binned rows must keep their keys, for training or for a custom metric."""
    return orders_rows(plan) or plan.settings.custom_metric is not None


def sketch_dataset(
    dataset: Dataset,
    plans: Sequence[FitPlan],
    choose_formulas: Callable[[Dataset, Holdout], tuple[Formula, ...]],
    phases: Phases,
    spill_folder: SpillFolder,
    backend: Backend,
    collective: Collective,
) -> SketchedDataset:
    """Add the derived features and initial margins, and find the bin cuts.

    All `plans` have the same initial model and `grid.bins_key`. The rows keep their keys if any of them needs those.
    """
    objective, constraints, settings = plans[0].objective, plans[0].constraints, plans[0].settings
    initial, holdout, copies = plans[0].initial, None, None
    with dataset.open_reader(backend) as reader:
        with phases.timing("statistics"):
            needs_order = may_have_statistics(dataset, settings)
            add_needed_keys(dataset, needs_order or any(map(orders_rows, plans)), settings, reader, collective)
            if needs_order:
                offsets = partial(without_offset, objective)
                dataset, copies = add_statistics(
                    dataset, settings, spill_folder, reader, collective, constraints.may_combine, offsets
                )
                dataset.validation[:] = append_statistics(dataset.validation, dataset.statistics, dataset, reader)
            runs_trials = any(plan.is_automatic and not plan.settings.early_stopping_rounds for plan in plans)
            if runs_trials or seeks_formulas(plans[0]):
                relatives = find_relatives(dataset, copies, needs_order, backend.threads, collective)
                holdout = Holdout(dataset, relatives, settings.seed, collective)
            has_keys = any(map(keeps_keys, plans))
            dropped: dict[str, Any] = dict.fromkeys(["contents"] if has_keys else ["contents", "keys"])
            dataset.training[:] = [replace(batch, **dropped) for batch in dataset.training]
            initial = initial and remap_to_schema(initial, dataset.schema, dataset.statistics)
        formulas = initial.formulas if initial else ()
        if holdout and seeks_formulas(plans[0]):
            with phases.timing("features"):
                formulas = choose_formulas(dataset, holdout)
        with phases.timing("sketch"):
            for batches in dataset.training, dataset.validation:
                batches[:] = insert_formulas(batches, formulas, dataset, spill_folder, reader)
            dataset, is_ordered = replace(dataset, formulas=formulas), settings.boosting_type == "ordered"
            replayed = _start_from(list_starts(initial, plans[0]), dataset, is_ordered, reader)
            layout = find_layout(dataset, plans[0], reader, backend, collective)
    return SketchedDataset(dataset, layout, initial, replayed, is_ordered, holdout)


def find_layout(
    dataset: Dataset, plan: FitPlan, reader: Backend, backend: Backend, collective: Collective
) -> BinLayout:
    """Find the cuts and lay out the bins. The validation batches get 0 where that is how trees read a missing value."""
    value_counts, constraints = count_values(dataset, collective), plan.constraints
    cuts, shares = find_cuts(dataset, value_counts, plan.settings.max_bins, reader, collective)
    for feature, formula in enumerate(dataset.formulas, len(dataset.schema.feature_names)):
        if not constraints.may_derive(formula.features):  # it serves only the initial model's trees
            cuts.pop(feature, None)
    as_zero = choose_features(dataset, shares, plan.settings.exportable_to == "xgboost")
    dataset.validation[:] = fill_missing(dataset.validation, as_zero)
    local_rows = dataset.rows[collective.rank]
    return lay_out(dataset, cuts | constraints.cuts, value_counts, as_zero, local_rows, backend.traits)


def _start_from(
    starts: Sequence[ModelContents], dataset: Dataset, is_ordered: bool, reader: Backend
) -> list[EncodedRows]:
    """Give the batches the margins of `list_starts`, in place. Ordered boosting instead replays the result."""
    if not starts:
        return []
    statistics = max((model.statistics for model in starts), key=len)[len(dataset.statistics) :]
    append = partial(append_statistics, statistics=statistics, dataset=dataset, reader=reader)
    add_initial_margins(dataset.validation, append(dataset.validation), starts, reader)
    if is_ordered:
        return append(dataset.training)[::-1]
    add_initial_margins(dataset.training, append(dataset.training), starts, reader)
    return []


def bin_dataset(
    sketched: SketchedDataset,
    plans: Sequence[FitPlan],
    spill_folder: SpillFolder,
    backend: Backend,
    collective: Collective,
) -> BinnedDataset:
    """Bin the rows, which consumes the batches. The blocks leave free the memory that any of the plans needs."""
    dataset, layout, initial = sketched.dataset, sketched.layout, sketched.initial
    device_layout = layout.moved(backend.to_device)
    rows = dataset.rows[collective.rank] + sum(batch.rows for batch in dataset.validation)
    reserved = max(_estimate_bytes(rows, layout, plan) for plan in plans)
    if initial is not None and len(plans) > 1:  # for the copy of the margins
        reserved += 4 * rows * plans[0].objective.outputs
    selected = max(count_selected_row_bytes(layout.facts, layout.stored, plan.settings) for plan in plans)
    budget = MemoryBudget(reserved, selected, spill_folder)
    bin_batches = bin_sparse_batches if dataset.is_sparse else bin_dense_batches
    used_layout = layout if dataset.is_sparse else device_layout  # sparse rows are binned on the host
    blocks = bin_batches(dataset.training, used_layout, budget, backend)
    validation = bin_batches(dataset.validation, used_layout, replace(budget, selected_row_bytes=0), backend)
    return BinnedDataset(dataset, layout, device_layout, blocks, validation, initial, sketched.replayed)


def _estimate_bytes(rows: int, layout: BinLayout, plan: FitPlan) -> int:
    """Estimate the memory for boosting. A bag needs that of its largest member, and the margins of all."""
    members = plan_members(plan)
    working = max(estimate_boosting_bytes(rows, one.objective, layout, one.settings) for one in members or [plan])
    return working + estimate_waiting_bytes(rows, members)


def add_needed_keys(
    dataset: Dataset, for_training: bool, settings: Settings, reader: Backend, collective: Collective
) -> None:
    """Add row keys where training needs them, and to the rows of a custom metric, which gets them in key order."""
    if for_training or (settings.custom_metric and not dataset.validation_rows):
        add_keys(dataset.training, settings.seed, reader, collective)
    if settings.custom_metric and dataset.validation_rows:
        add_keys(dataset.validation, settings.seed, reader, collective)


def append_refit_features(
    dataset: Dataset, plan: FitPlan, spill_folder: SpillFolder, reader: Backend, collective: Collective
) -> list[EncodedRows]:
    """Return the training and then the validation batches of a refit, with the initial model's derived features."""
    assert plan.initial is not None
    settings, statistics, training = plan.settings, plan.initial.statistics, None
    has_new_leaves = settings.refit_decay < 1
    needs_keys = has_new_leaves and (bool(statistics) or plan.objective.task == "ranking")
    add_needed_keys(dataset, needs_keys, settings, reader, collective)
    if has_new_leaves and statistics:
        offsets = partial(without_offset, plan.objective)
        training = encode_seen_rows(dataset, statistics, settings, spill_folder, reader, collective, offsets)
    if training is None:
        training = append_statistics(dataset.training, statistics, dataset, reader)
    batches = training + append_statistics(dataset.validation, statistics, dataset, reader)
    return insert_formulas(batches, plan.initial.formulas, dataset, spill_folder, reader)


def append_statistics(
    batches: list[EncodedRows], statistics: Sequence[Statistic], dataset: Dataset, reader: Backend
) -> list[EncodedRows]:
    """Return batches whose matrices, when loaded, also have the target-statistic features that scoring computes."""
    encoder = TargetStatisticEncoder(statistics, dataset.schema.categories, reader.to_device)

    def load(batch: EncodedRows) -> Array:
        return encoder.transform(batch.load_matrix())

    return [replace(batch, load_matrix=partial(load, batch)) for batch in batches]
