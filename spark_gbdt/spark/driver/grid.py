"""Fits a parameter grid, with one Spark stage for each group of fits that can share their rows."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pyspark.sql import DataFrame

from spark_gbdt.model.booster import Booster
from spark_gbdt.spark.driver.training import FitRequest, train_on_cluster
from spark_gbdt.training.grid import fitting_order, group_by_key, rows_key, trees_key
from spark_gbdt.training.progress.summary import FitSummary


class GridModels(Iterator[tuple[int, Any]]):
    """A thread-safe iterator of (index, model). A group is trained when its first model is requested."""

    def __init__(
        self, dataset: DataFrame, requests: Sequence[FitRequest], to_model: Callable[[int, Booster, FitSummary], Any]
    ) -> None:
        def key(index: int) -> Any:
            request = requests[index]
            return request.fields, rows_key(request.config), request.cluster_settings, id(request.initial)

        self._left: deque[tuple[int, _Group]] = deque()
        for indices in group_by_key(range(len(requests)), key):
            group = _Group(dataset, {index: requests[index] for index in indices})
            self._left.extend((index, group) for index in indices)
        self._to_model, self._lock = to_model, threading.Lock()

    def __next__(self) -> tuple[int, Any]:
        with self._lock:
            if not self._left:
                raise StopIteration
            index, group = self._left.popleft()
        try:
            return index, self._to_model(index, *group.take(index))
        except StopIteration as error:  # from a callback; it would be mistaken for the end of the grid
            raise RuntimeError("A callback raised StopIteration. To stop a fit, return True.") from error


class _Group:
    """The fits that share their rows, by grid index. They are trained together, once."""

    def __init__(self, dataset: DataFrame, requests: dict[int, FitRequest]) -> None:
        self._dataset, self._requests = dataset, requests
        self._lock = threading.Lock()
        self._results: dict[int, tuple[Booster, FitSummary]] | None = None
        self._error: BaseException | None = None

    def take(self, index: int) -> tuple[Booster, FitSummary]:
        """Return one fit's booster and summary, training the group on the first call.

        A failure is stored and raised for every fit, so that waiting threads do not each repeat the training.
        """
        with self._lock:
            if self._error is not None:
                raise self._error
            if self._results is None:
                try:
                    self._results = self._train()
                except BaseException as error:
                    self._error = error
                    raise
            return self._results.pop(index)

    def _train(self) -> dict[int, tuple[Booster, FitSummary]]:
        """Train the longest fit of each family that grows the same trees, and truncate it for the others."""
        fits = self._requests
        # Callbacks may stop a fit anywhere, so a fit with callbacks shares its trees with no other.
        families = group_by_key(fits, lambda index: index if fits[index].callbacks else trees_key(fits[index].config))
        longest = [
            max((fits[index] for index in family), key=lambda fit: fit.config.settings.max_iter) for family in families
        ]
        order = fitting_order([fit.config for fit in longest])
        trained = train_on_cluster(self._dataset, [longest[family_index] for family_index in order])
        results = {}
        for family_index, longest_result in zip(order, trained, strict=True):
            for index in families[family_index]:
                settings = fits[index].config.settings
                is_whole = settings.refit or fits[index].config.is_automatic
                result = longest_result if is_whole else longest_result.truncate(settings.max_iter, settings)
                results[index] = Booster(result.contents), result.summary
        return results
