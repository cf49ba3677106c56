"""Gives a model's outputs to Spark by its Params: as columns of a DataFrame, or as a SQL function."""

from collections.abc import Mapping
from dataclasses import dataclass

from pyspark.sql import DataFrame, SparkSession

from spark_gbdt.ensemble.slot_matching import assemble_columns
from spark_gbdt.errors import DataError, SettingError
from spark_gbdt.features.name_matching import order_like_model
from spark_gbdt.model.booster import Booster, contents_of
from spark_gbdt.spark.driver.python_scoring import add_python_scores, plan_leaf_column, plan_shap_column
from spark_gbdt.spark.driver.score_columns import Output, Scores, ScoringInput
from spark_gbdt.spark.driver.scoring import add_scores, find_python_reason
from spark_gbdt.spark.params import BoostingParams
from spark_gbdt.spark.roles import find_features, role_field
from spark_gbdt.spark.schema.columns import Columns
from spark_gbdt.spark.scoring.functions import define_function
from spark_gbdt.spark.scoring.messages import Signature


@dataclass(frozen=True)
class ModelOutputs:
    """What a model gives with the first `rounds` rounds of its booster, which hold `trees` trees."""

    stage: BoostingParams
    booster: Booster
    rounds: int | None
    trees: int
    scores: Scores
    by_param: Mapping[str, Output]

    def append_to(self, dataset: DataFrame) -> DataFrame:
        """Append a column for each output whose Param is not empty."""
        stage, columns = self.stage, Columns.of(dataset)
        features = find_features(stage, columns, self.booster)
        names = {param: name for param in (*self.by_param, "leafCol", "shapCol") if (name := stage.getOrDefault(param))}
        _check_names(columns, names)
        if not names:
            return dataset
        booster, device = features.model or self.booster, stage.getOrDefault("device")
        offset = role_field(stage, columns, "offset", contents_of(booster).offset)
        source = ScoringInput(booster, self.rounds, features.fields, features.slot_orders, offset)
        source.check_types()
        if wanted := {names[param]: output for param, output in self.by_param.items() if param in names}:
            dataset = add_scores(dataset, source, device, self.scores, wanted)
        # Leaves and SHAP values have separate UDFs, so Spark skips one whose column a query does not use.
        if "leafCol" in names:
            scores, output = plan_leaf_column(self.trees)
            dataset = add_python_scores(dataset, source, device, scores, {names["leafCol"]: output})
        if "shapCol" in names:
            scores, output = plan_shap_column(booster)
            dataset = add_python_scores(dataset, source, device, scores, {names["shapCol"]: output})
        return dataset

    def register(self, spark: SparkSession, name: str, output: str) -> None:
        """Define the session's function `name`, which gives the output whose Param is `output` and "Col"."""
        fields = {param.removesuffix("Col"): str(column.field) for param, column in self.by_param.items()}
        if not (isinstance(name, str) and name):
            raise SettingError(f"name must be the function's name, but is {name!r}.")
        if not isinstance(output, str) or output not in fields:
            raise SettingError(f"output must be one of {list(fields)} for this model, but is {output!r}.")
        if reason := find_python_reason(spark, "cpu"):
            raise SettingError(f"A model cannot be a SQL function in this session, because {reason}. Use transform.")
        contents, known = contents_of(self.booster), self.booster.input_columns
        param, names = self.stage._feature_columns()
        if param == "featuresCol" and len(known) > 1:
            contents = assemble_columns(contents, names[0])
        elif len(names) != len(known):
            raise SettingError(f"{param} names {len(names)} column(s), but the model needs {len(known)}.")
        names, offset = order_like_model(known, names, param), self.stage._optional("offsetCol") or contents.offset
        signature = Signature(names, offset, None, self.scores.thresholds, self.scores.main_output)
        field = "label" if output == "predictedLabel" else fields[output]
        define_function(spark, name, contents, self.rounds, signature, field)


def _check_names(columns: Columns, names: Mapping[str, str]) -> None:
    taken: dict[str, str] = {}
    for param, name in names.items():
        if columns.named(name):
            raise DataError(f"The data already has a column {name!r}. Drop it, or set {param} to another name.")
        other = taken.setdefault(columns.fold(name), param)
        if other != param:
            raise SettingError(f"{other} and {param} are both {name!r}.")
