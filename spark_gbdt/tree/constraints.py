"""Resolves the user's monotone constraints, interaction constraints and bin borders to features and bin columns."""

from functools import reduce
from operator import and_

import numpy as np

from spark_gbdt.dataset.load import Dataset
from spark_gbdt.ensemble.contents import ModelContents
from spark_gbdt.ensemble.forest import TreeEnsemble
from spark_gbdt.errors import DataError
from spark_gbdt.features.borders import Borders
from spark_gbdt.features.target_statistics import list_members
from spark_gbdt.params.settings import Settings
from spark_gbdt.utils.arrays import flush_subnormals

_MIN_COVER = 1e-100  # stands in for the cover of a leaf that no row reached


class Constraints:
    """The monotone directions, interaction groups and fixed bin borders of one fit, by feature index."""

    def __init__(self, dataset: Dataset, settings: Settings) -> None:
        schema = dataset.schema
        directions = schema.by_feature(settings.monotone_constraints or {}, "Monotone column")
        self._directions = {feature: direction for feature, direction in directions.items() if direction}
        self._borders = schema.by_feature(settings.bin_borders or {}, "Column with bin borders")
        self._exact = schema.borders
        for what, features in (("a monotone constraint", self._directions), ("bin borders", self._borders)):
            for feature in sorted(features.keys() & schema.categories.keys()):
                raise DataError(f"Feature {schema.feature_names[feature]!r} is categorical, and cannot have {what}.")
        groups = settings.interaction_constraints or []
        self._words = len(groups) // 64 + 1 if groups else 0
        # By feature, a bit for each interaction group that it is in. Bit 0 is the group of all unlisted features.
        self._listed: dict[int, int] = {}
        for number, group in enumerate(groups, 1):
            for feature in (feature for name in group for feature in schema.find_features(name, "Interacting column")):
                self._listed[feature] = self._listed.get(feature, 0) | (1 << number)

    @property
    def is_monotone(self) -> bool:
        """Whether any feature has a monotone constraint."""
        return bool(self._directions)

    @property
    def cuts(self) -> dict[int, np.ndarray]:
        """The user's bin borders by feature, as sorted and distinct float32 thresholds on its values or its ranks."""
        return {
            feature: self._exact[feature].find_thresholds(Borders.of_doubles(np.array(borders)).points)
            if feature in self._exact
            else np.unique(flush_subnormals(np.array(borders)))
            for feature, borders in self._borders.items()
        }

    def may_combine(self, features: tuple[int, ...]) -> bool:
        """Tell whether the interaction constraints allow these features together."""
        return bool(self._groups(features))

    def may_derive(self, features: tuple[int, ...]) -> bool:
        """Tell whether trees may split on a formula of these features.

        Such a split would evade a feature's monotone constraint or its bin borders.
        """
        is_free = self._directions.keys().isdisjoint(features) and self._borders.keys().isdisjoint(features)
        return is_free and self.may_combine(features)

    def check_refit(self, model: ModelContents) -> None:
        """Raise DataError if no leaf values can make the model monotone, since it splits on a constrained formula."""
        names = model.schema.feature_names
        for formula in model.formulas:
            for feature in sorted(self._directions.keys() & formula.features):
                raise DataError(
                    f"A refit cannot make the model monotone in {names[feature]!r}, since its trees split on "
                    f"{formula.format(names)!r}. Fit a new model with the constraint."
                )

    def table(self, dataset: Dataset, features: np.ndarray, enforces_monotone: bool) -> np.ndarray:
        """Return `TreeWorkspace.constraints` for bin columns whose features are `features`.

        `enforces_monotone` is whether the split search enforces monotone directions. With vector leaves it cannot,
        since the tree grows on a sketch of the gradients that has random factors.
        """
        if not (self._words or (enforces_monotone and self._directions)):
            return np.empty((0, 1), np.int64)
        first = len(dataset.schema.feature_names)
        derived = list_members(dataset.formulas, dataset.statistics)
        members = [(feature,) if feature < first else derived[feature - first] for feature in features.tolist()]
        bits = b"".join(self._groups(each).to_bytes(8 * self._words, "little") for each in members if self._words)
        words = np.frombuffer(bits, "<i8").reshape(len(features), self._words)
        return np.column_stack([self._get_directions(features) * enforces_monotone, words])

    def enforce_monotone(self, tree: TreeEnsemble, values: np.ndarray) -> np.ndarray:
        """Pool a tree's leaf values, of shape (leaf width, nodes), until it meets every monotone constraint."""
        directions = self._get_directions(tree.features) * (tree.thresholds > -np.inf)
        if not directions.any():
            return values
        # Imported late, since a GPU fit needs Numba for little else.
        from spark_gbdt.backends.cpu.tree.isotonic import project

        splits = (tree.features, tree.thresholds, tree.missing_goes_left, tree.category_counts, tree.categories)
        return project(tree.left_children, directions, splits, np.maximum(tree.covers, _MIN_COVER), values)

    def _groups(self, features: tuple[int, ...]) -> int:
        """Return the bit mask of the interaction groups that contain all these features."""
        return reduce(and_, (self._listed.get(feature, 1) for feature in features))

    def _get_directions(self, features: np.ndarray) -> np.ndarray:
        return np.array([self._directions.get(feature, 0) for feature in features.tolist()], np.int64)
