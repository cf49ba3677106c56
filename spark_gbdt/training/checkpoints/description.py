"""Describes a fit by a digest of each thing that decides its trees, and makes the fit's key from that description.

Comparing two descriptions tells the user why a fit does not resume from the checkpoints of another.
"""

import hashlib
import json
import reprlib
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

import spark_gbdt
from spark_gbdt.backends.devices import Backend
from spark_gbdt.backends.hashing import mixed
from spark_gbdt.collective.base import Collective
from spark_gbdt.dataset.batches import EncodedRows
from spark_gbdt.dataset.load import Dataset
from spark_gbdt.dataset.row_keys import mix_in_targets
from spark_gbdt.ensemble.contents import ModelContents
from spark_gbdt.features.roles import Roles
from spark_gbdt.objectives.definitions import Objective
from spark_gbdt.params.settings import Settings, recorded_values
from spark_gbdt.training.checkpoints.folder import CheckpointFolder
from spark_gbdt.training.checkpoints.functions import describe_function
from spark_gbdt.training.checkpoints.probes import probe_functions
from spark_gbdt.utils.arrays import to_host

_MAX_EXAMINED = 100  # the limit on other fits to examine, since each costs two calls to the store
# These settings also change the rows' digest. If one differs, the digest cannot show whether the input differs.
_SETTINGS_THAT_ENCODE_ROWS = {
    *("objective", "class_weights", "positive_label"),
    *("category_encoding", "max_categories", "exportable_to", "bin_borders"),
}

Others = dict[str, dict[str, Any] | None]  # the descriptions of fits, by key


def describe_fit(
    dataset: Dataset,
    roles: Roles,
    settings: Settings,
    objective: Objective,
    initial: ModelContents | None,
    backend: Backend,
    collective: Collective,
) -> dict[str, Any]:
    """Describe a fit as JSON values. Apart from the release and the row counts it holds only digests, and no data."""
    with dataset.open_reader(backend) as reader:
        row_sums = np.array([_sum_row_hashes(batches, reader) for batches in (dataset.training, dataset.validation)])
    collective.sum(row_sums.view(np.int64))
    tables = sorted(dataset.schema.categories.items())
    arrays = [array for _, table in tables for array in table.arrays]
    arrays += [borders.points for _, borders in sorted(dataset.schema.borders.items())]
    encodings = {feature: [found.encoding, found.may_combine] for feature, found in dataset.categories.items()}
    sizes = [[feature for feature, _ in tables], [len(array) for array in arrays]]
    columns: list[Any] = [
        [column.name, column.slots, column.time, column.slot_names] for column in dataset.schema.columns
    ]
    columns += [[column.name, column.reading] for column in dataset.schema.columns if column.reading]
    row_arrays, values = sorted(dataset.empty_batch.by_row), recorded_values(settings).items()
    row_counts = [int(sum(dataset.rows)), int(dataset.validation_rows)]
    centers = [dataset.label_centers] * bool(dataset.label_centers)  # the rows' hashes are of the centred labels
    digests = {name: _digest(describe_function(value) if callable(value) else value) for name, value in values}
    for name, results in probe_functions(dataset, objective, settings, backend, collective).items():
        digests[name] = _digest(digests[name], [results])
    return {
        "release": spark_gbdt.__version__,
        "row_counts": row_counts,
        "rows": _digest([row_counts, row_sums.tolist(), dataset.classes, encodings, sizes, *centers], arrays),
        "columns": _digest([columns, row_arrays, sorted(encodings), sorted(roles.encodings.items())]),
        "initial": initial and initial.fingerprint(),
        "settings": digests,
    }


def derive_key(description: dict[str, Any]) -> str:
    """Return the fit's key: 32 hex digits, which name its subfolder."""
    return _digest(description)


def _digest(facts: Any, arrays: Sequence[np.ndarray] = ()) -> str:
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:32]


def _sum_row_hashes(batches: list[EncodedRows], reader: Backend) -> np.ndarray:
    """Return a 128-bit checksum of the rows, as two uint64 sums, which does not depend on the rows' order."""
    sums = np.zeros(2, np.uint64)
    for batch in batches:
        hashes = mix_in_targets(batch, reader.sampling.hash_rows(batch.load_matrix()), reader)
        # A row's hash is a sum over its values. Unmixed, two rows could swap a value unnoticed.
        sums += to_host(mixed(hashes + mixed(hashes[:, ::-1])).sum(axis=0))
    return sums


def find_other_fits(folder: CheckpointFolder, current_keys: Collection[str]) -> Others:
    """Return the descriptions of the other fits that have checkpoints in the folder."""
    keys = [key for key in folder.list_keys() if key not in current_keys][:_MAX_EXAMINED]
    others: Others = {}
    for key in keys:
        with suppress(OSError):  # the subfolder of another user may be unreadable
            if folder.list_newest_first(key):
                others[key] = folder.read_description(key)
    return others


def explain_fresh_start(description: dict[str, Any], others: Others, folder: CheckpointFolder) -> str:
    """Return a message that says how the most similar other fit differs from this one.

    It shows no setting's value, since that may be a value from the rows.
    """
    compared = {key: _compare(description, other, folder.spell) for key, other in others.items()}
    key = min(compared, key=lambda key: compared[key][0])
    rest = f" Those of {len(others) - 1} more fit(s) in that folder do not match either." if len(others) > 1 else ""
    return f"The fit does not resume from the checkpoints in {folder.locate(key)}, because {compared[key][1]}.{rest}"


def _compare(this: dict[str, Any], other: dict[str, Any] | None, spell: Callable[[str], str]) -> tuple[float, str]:
    """Return how far the other fit is from this one, and the reason why its checkpoints do not match."""
    unrelated = float("inf")
    if other is None:
        return unrelated, "another release of spark-gbdt wrote them"
    if other.get("release", this["release"]) != this["release"]:
        return unrelated, f"another release of spark-gbdt, {reprlib.repr(other['release'])}, wrote them"
    if not (this.keys() <= other.keys() and isinstance(other["settings"], dict)):
        return unrelated, "their description is damaged"
    settings = [name for name, digest in this["settings"].items() if other["settings"].get(name) != digest]
    parts = {"columns": "other columns or column encodings", "initial": "another initial model"}
    differences = [words for part, words in parts.items() if this[part] != other[part]]
    evidence = "rows" if _SETTINGS_THAT_ENCODE_ROWS.isdisjoint(settings) else "row_counts"
    if not differences and this[evidence] != other[evidence]:  # other columns or another model change the rows anyway
        differences.append("other rows")
    differences += [f"another {spell(name)}" for name in settings]
    if not differences:
        return 0, "their folder has been renamed"
    return len(differences), f"they are of a fit with {' and '.join(differences)}"
