"""Describes a model to people: its metadata, its features' importances, and its trees as a table and as text."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from spark_gbdt import __version__
from spark_gbdt.ensemble.contents import ModelContents
from spark_gbdt.ensemble.file_format import VERSION
from spark_gbdt.ensemble.forest import TreeTopology
from spark_gbdt.ensemble.thresholds import iterate_ranked_splits
from spark_gbdt.features.schema import FeatureSchema
from spark_gbdt.params.settings import Settings, recorded_values
from spark_gbdt.params.specs import Spec
from spark_gbdt.utils.arrays import running_sums
from spark_gbdt.utils.limits import MAX_LISTED_FEATURES

_KIND = Spec(str, "gain", "What `feature_importance` sums.", choices=("gain", "count", "cover"))


def make_metadata(settings: Settings, rows: int, validation_rows: int) -> dict[str, Any]:
    """Return the JSON values for `ModelContents.metadata`. A user's function is recorded by its name.

    Like the trees, they do not depend on where or how the fit ran.
    """
    facts = {
        "version": __version__,
        "rows": int(rows),
        "validation_rows": int(validation_rows),
        "settings": recorded_values(settings),
    }
    return dict(json.loads(json.dumps(facts, default=lambda func: getattr(func, "__name__", type(func).__name__))))


def describe_model(contents: ModelContents) -> dict[str, Any]:
    """Return `Booster.metadata`: a copy of the fit's metadata, plus the format version, the schema and the offset."""
    columns = [
        {
            "name": encoder.column.name,
            "type": encoder.type_name,
            "slots": encoder.column.slots,
            "categories": {encoder.column.feature_name(slot): len(table) for slot, table in encoder.tables.items()},
            **encoder.column.reading,
        }
        for encoder in contents.schema.encoders
    ]
    recorded = json.loads(json.dumps(contents.metadata))
    recorded |= {"derived_features": name_formulas(contents)} if contents.formulas else {}
    return recorded | {"format_version": VERSION, "schema": columns, "offset": contents.offset}


def sum_importances(contents: ModelContents, kind: str) -> np.ndarray:
    """Return the total "gain", "count" or "cover" of each feature's splits, in the schema's order."""
    forest, features = contents.forest, len(contents.schema.feature_names)
    is_split = forest.features >= 0
    amounts = {"gain": forest.gains, "count": is_split, "cover": forest.covers}[_KIND.checked("kind", kind)]
    totals = np.zeros(contents.width)  # the pages of features without splits are never touched, and take no memory
    np.add.at(totals, forest.features[is_split], amounts[is_split])
    totals, of_formulas, derived = np.split(totals, [features, contents.first_statistic])
    for formula, total in zip(contents.formulas, of_formulas, strict=True):
        totals[list(formula.features)] += total / len(formula.features)
    for statistic in contents.statistics:
        statistic_totals, derived = np.split(derived, [len(statistic.values)])
        totals[list(statistic.features)] += statistic_totals.cumsum()[-1] / len(statistic.features)
    return totals


class _Importances(Mapping[str, float]):
    """The importances of more features than a dict could hold the names of."""

    def __init__(self, schema: FeatureSchema, totals: np.ndarray) -> None:
        self._schema, self._totals = schema, totals

    def __len__(self) -> int:
        return len(self._totals)

    def __iter__(self) -> Iterator[str]:
        return iter(self._schema.feature_names)

    def __getitem__(self, name: str) -> float:
        if (feature := self._schema.find_feature(name)) is None:
            raise KeyError(name)
        return float(self._totals[feature])


def map_importances(contents: ModelContents, kind: str) -> Mapping[str, float]:
    """Return the result of `sum_importances` by feature name."""
    schema, totals = contents.schema, sum_importances(contents, kind)
    if len(totals) > MAX_LISTED_FEATURES:
        return _Importances(schema, totals)
    return dict(zip(schema.feature_names, totals.tolist(), strict=True))


def trees_table(contents: ModelContents) -> pa.Table:
    """Return a table with one row per node. docs/guides/explaining.md lists the columns."""
    forest, topology = contents.forest, TreeTopology(contents.forest)
    is_leaf, is_categorical, (nodes, width) = topology.is_leaf, forest.category_counts > 0, forest.values.shape
    used, inverse = np.unique(forest.features.clip(0), return_inverse=True)
    values = pa.array(forest.values.ravel())
    if width > 1:
        values = pa.FixedSizeListArray.from_arrays(values, width)
    names = pa.array(_name_features(contents, used.tolist()), pa.large_string())
    list_starts, listed = running_sums(forest.category_counts), _decode_categories(contents)
    thresholds, exact = _read_thresholds(contents)
    return pa.table(
        {
            "tree": topology.trees,
            "round": topology.trees // forest.trees_per_round,
            "output": pa.array(topology.trees % forest.trees_per_round, mask=np.full(nodes, width > 1)),
            "node": np.arange(nodes) - forest.roots[topology.trees],
            "depth": topology.depths,
            "feature": names.take(pa.array(inverse, mask=is_leaf)),
            "threshold": pa.array(thresholds, mask=is_leaf | is_categorical),
            **({"exact_threshold": pa.array(exact, pa.large_string())} if contents.schema.borders else {}),
            "categories": pa.LargeListArray.from_arrays(list_starts, listed, mask=pa.array(~is_categorical)),
            "missing_goes_left": pa.array(forest.missing_goes_left.astype(bool), mask=is_leaf),
            "left": pa.array(forest.left_children, mask=is_leaf),
            "right": pa.array(forest.left_children + 1, mask=is_leaf),
            "leaf": pa.array(topology.leaves_before, mask=~is_leaf),
            "value": values.take(pa.array(np.arange(nodes), mask=~is_leaf)),
            "gain": pa.array(forest.gains, mask=is_leaf),
            "cover": forest.covers,
        }
    )


def _read_thresholds(contents: ModelContents) -> tuple[np.ndarray, np.ndarray]:
    """Return each node's threshold as a value of its feature, and as text with all digits if it is an exact border."""
    forest, schema = contents.forest, contents.schema
    thresholds = forest.thresholds.astype(np.float64 if schema.borders else np.float32)
    texts = np.full(len(thresholds), None, object)
    for feature, nodes, indices in iterate_ranked_splits(forest, schema.borders):
        borders, time = schema.borders[feature], schema.find_column(feature).time
        thresholds[nodes] = borders.doubles[indices]
        texts[nodes] = [borders.format(index, time) for index in indices.tolist()]
    return thresholds, texts


def tree_lines(contents: ModelContents) -> Iterator[str]:
    """Yield the lines of a text dump of the trees, in the style of MLlib's `toDebugString`."""
    forest, nodes = contents.forest, trees_table(contents).to_pylist()
    if contents.origins:
        yield f"  Origin: {', '.join(map(repr, contents.origins))}"
    yield f"  Base margin: {_format_numbers(forest.base_margins.tolist())}"
    for tree, root in enumerate(forest.roots.tolist()):
        yield f"  Tree {tree}" + f" (output {nodes[root]['output']})" * (forest.trees_per_round > 1) + ":"
        pending: list[str | dict[str, Any]] = [nodes[root]]
        while pending:
            if isinstance(node := pending.pop(), str):
                yield node
                continue
            indent = " " * (4 + node["depth"])
            if node["leaf"] is not None:
                yield f"{indent}Predict: {_format_numbers(node['value'])}"
                continue
            yield f"{indent}If ({_format_condition(node, True)})"
            pending += [nodes[root + node["right"]], f"{indent}Else ({_format_condition(node, False)})"]
            pending.append(nodes[root + node["left"]])


def split_categories(node: dict[str, Any]) -> tuple[list[str], list[str]]:
    """Return the unhashed values that a row of `trees_table` lists, and a phrase for its hashed ones, if any."""
    unhashed = [value for value in node["categories"] if value is not None]
    hashed = len(node["categories"]) - len(unhashed)
    return unhashed, [f"{hashed} rare value{'s' * (hashed > 1)}"] if hashed else []


def _format_condition(node: dict[str, Any], is_left: bool) -> str:
    takes_missing = node["missing_goes_left"] == is_left
    if node["categories"] is None:
        test = f"{'<' if is_left else '>='} {node.get('exact_threshold') or _format_numbers(node['threshold'])}"
    else:
        unhashed, hashed = split_categories(node)
        test = "not " * takes_missing + f"in {{{', '.join([*map(repr, unhashed), *hashed])}}}"
    return f"{node['feature']} {test}" + " or missing" * takes_missing


def _format_numbers(values: float | list[float]) -> str:
    return ", ".join(map(str, np.array(values, np.float32, ndmin=1)))


def name_formulas(contents: ModelContents) -> list[str]:
    """Return the names of the features that the model's formulas give."""
    return [formula.format(contents.schema.feature_names) for formula in contents.formulas]


def _name_features(contents: ModelContents, features: list[int]) -> list[str]:
    names = contents.schema.feature_names
    derived = name_formulas(contents) + [
        f"statistic {number} of {' & '.join(names[feature] for feature in statistic.features)}"
        for statistic in contents.statistics
        for number in range(len(statistic.values))
    ]
    return [names[feature] if feature < len(names) else derived[feature - len(names)] for feature in features]


def _decode_categories(contents: ModelContents) -> pa.Array:
    """Return the value of each code in `forest.categories`, as a string."""
    forest, texts = contents.forest, np.empty(len(contents.forest.categories), object)
    code_features = forest.category_features
    for feature in np.unique(code_features).tolist():
        unhashed, codes = contents.schema.categories[feature].values, forest.categories[code_features == feature]
        values = unhashed.take(pa.array(codes, mask=codes >= len(unhashed)))  # a hashed value becomes null
        values = contents.schema.exact_features[feature].decode(values)
        texts[code_features == feature] = values.cast(pa.large_string()).to_numpy(zero_copy_only=False)
    return pa.array(texts, pa.large_string())
