"""What the jobs print."""

import json
from collections.abc import Mapping, Sequence

from spark_gbdt.spark.model import BoostingModel

_MOST_NAMES = 30


def describe_fit(model: BoostingModel) -> str:
    summary, booster = model.summary, model.booster
    lines = [
        f"Trained {booster.num_trees:,} rounds ({booster.objective}) "
        f"on {sum(summary.rows):,} rows of {model.numFeatures:,} features."
    ]
    if summary.positive_class is not None:
        lines.append(f"  positive class: {summary.positive_class!r}")
    for name, values in booster.history.items():
        lines.append(f"  {name}: {values[0]:.6g} after the first round, {values[-1]:.6g} after round {len(values):,}")
    lines.append(f"  read: the {summary.read_way} way, because {summary.read_reason}")
    for name, why in dict.fromkeys(zip(summary.decoders or (), summary.decoder_reasons or (), strict=True)):
        lines.append(f"  decoder: {name}; {why}")
    for rank, (device, threads, rows) in enumerate(zip(summary.devices, summary.threads, summary.rows, strict=True)):
        lines.append(f"  worker {rank}: {device}, {threads} thread(s), {rows:,} rows")
    if len(summary.rows) > 1:
        lines.append(f"  transport: {summary.transport}")
    lines.append("  seconds: " + ", ".join(f"{phase} {seconds:.1f}" for phase, seconds in summary.seconds.items()))
    return "\n".join(lines)


def describe_features(model: BoostingModel) -> str:
    schema = model.booster._contents.schema
    names: dict[str, list[str]] = {"numeric": [], "dates": [], "categorical": []}
    for column, span in schema.spans():
        if column.slots is not None:
            names["numeric"].append(f"{column.name} ({column.slots:,} slots)")
            names["categorical"] += [schema.feature_names[own] for own in schema.categories if own in span]
        else:
            kind = "categorical" if span.start in schema.categories else "dates" if column.time else "numeric"
            names[kind].append(column.name)
    return "\n".join(f"  {kind}: {_listed(own)}" for kind, own in names.items() if own)


def describe_metrics(rows: int, metrics: Mapping[str, float], as_json: bool) -> str:
    if as_json:
        return json.dumps({"rows": rows, **metrics})
    width = max(map(len, metrics))
    return "\n".join([f"On {rows:,} rows:", *(f"  {name:<{width}}  {value:.6g}" for name, value in metrics.items())])


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more
