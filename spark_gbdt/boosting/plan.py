"""What a fit is to do, once its rows have been read."""

from dataclasses import dataclass, replace

from spark_gbdt.boosting.constraints import Constraints
from spark_gbdt.boosting.evaluation import metric_names
from spark_gbdt.boosting.objectives import Objective, objective_name, objective_of
from spark_gbdt.conflicts import check_conflicts
from spark_gbdt.data.dataset import Dataset
from spark_gbdt.data.roles import Roles
from spark_gbdt.settings import Settings


@dataclass(frozen=True)
class Plan:
    settings: Settings  # which name the objective
    objective: Objective
    constraints: Constraints
    metrics: list[str]

    @classmethod
    def of(cls, settings: Settings, roles: Roles, dataset: Dataset) -> "Plan":
        settings = replace(settings, objective=objective_name(roles, dataset))
        check_conflicts(settings, str)
        objective = objective_of(settings, dataset)
        metrics = metric_names(objective, settings, roles.validation is not None, roles.query is not None)
        return cls(settings, objective, Constraints(dataset, settings), metrics)
