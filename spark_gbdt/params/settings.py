"""Each setting's default, range and help, written once for `train`, the Spark Params and the job files."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any

from spark_gbdt.errors import SettingError
from spark_gbdt.params import specs as kinds
from spark_gbdt.params.objectives import OBJECTIVES
from spark_gbdt.params.specs import Spec

EXPORT_FORMATS = ("xgboost", "lightgbm", "onnx")
MAX_CHOSEN_ROUNDS = 1000  # of a fit without `max_iter`
MAX_BAG_ROUNDS = 10_000  # likewise, of all members of a bag together


def _setting(kind: Callable[[Any], Any], default: Any, help: str, **limits: Any) -> Any:
    """Declare a dataclass field that carries its `Spec` as metadata."""
    return field(default_factory=lambda: copy(default), metadata={"spec": Spec(kind, default, help, **limits)})


# `_setting` declares one that decides how rows are loaded. These declare those that first matter in a later step.
_for_statistics = partial(_setting, step="statistics")
_for_bins = partial(_setting, step="bin")
_for_trees = partial(_setting, step="boost")


def _flag(help: str, step: str = "boost", affects_model: bool = True) -> Any:
    return _setting(kinds.to_flag, False, help, takes="True or False", step=step, affects_model=affects_model)


def _choice(choices: tuple[str, ...], help: str, **options: Any) -> Any:
    """Declare a setting that is one of some words, by default the first."""
    return _setting(str, choices[0], help, choices=choices, **options)


def _share(help: str) -> Any:
    """Declare a setting that is a fraction in (0, 1], by default 1."""
    return _for_trees(float, 1.0, help, minimum=0, excludes_minimum=True, maximum=1)


@dataclass(frozen=True)
class Settings:
    """The settings of a fit, with or without Spark."""

    objective: str = _choice(
        ("auto", *OBJECTIVES), "The loss to minimise. 'auto' chooses it from the label.", step="statistics"
    )
    quantile_probabilities: list[float] = _for_trees(
        kinds.to_levels,
        [0.5],
        "The quantiles that the 'quantile' objective fits.",
        takes="ascending numbers between 0 and 1",
    )
    variance_power: float = _for_trees(
        float, 1.5, "The variance power of the 'tweedie' objective. 1 is Poisson, and 2 is gamma.", minimum=1, maximum=2
    )
    huber_delta: float | None = _for_trees(
        float,
        None,
        "The residual at which the 'huber' loss turns linear. By default it is the labels' interquartile range.",
        minimum=1e-30,
        maximum=1e18,
    )
    truncation_level: int = _for_trees(
        int,
        30,
        "The 'lambdarank' objective uses only the pairs with a row among this many top rows of the query.",
        minimum=1,
        maximum=2**31,
    )
    class_weights: Any = _for_bins(
        kinds.to_class_weights,
        None,
        "A factor for each class, which multiplies the weights of its training rows.",
        takes="'balanced', or positive numbers in a list or by label",
    )
    positive_label: Any = _setting(
        kinds.to_label,
        None,
        "Of two classes, the one whose probability is predicted. By default it is the last.",
        takes="a string, boolean or whole number",
    )
    custom_objective: Callable[..., Any] | None = _for_trees(
        kinds.to_function,
        None,
        "A function that computes gradients and Hessians from labels and margins, in place of the objective.",
        takes="a function",
    )
    vector_leaves: bool = _flag("Whether one tree serves all classes or targets, instead of one tree for each.")
    max_iter: int = _for_trees(
        int,
        100,
        "The number of boosting rounds. Each grows one tree for each class, target or quantile. Unless it is set, the "
        "fit chooses it on held-out rows, along with the learning rate and the kind of trees.",
        minimum=1,
    )
    quality: str = _choice(
        ("standard", "best"),
        "How much work the fit spends on accuracy. 'best' searches for up to eight differing fits and merges them into "
        "one model, at up to 20 times the cost.",
        step="statistics",
    )
    validation_fraction: float | None = _for_trees(
        float,
        None,
        "The share of the rows that is held out to choose the number of rounds. By default it is 0.2, or 0.1 from "
        "100,000 rows.",
        minimum=0,
        excludes_minimum=True,
        maximum=0.5,
    )
    step_size: float = _for_trees(
        float,
        0.1,
        "The learning rate, which multiplies each tree's leaf values.",
        minimum=0,
        excludes_minimum=True,
        maximum=1,
    )
    boosting_type: str = _choice(
        ("plain", "ordered", "forest"),
        "How trees are combined. 'plain' is ordinary boosting, 'ordered' scores each row's splits with a model that "
        "has not seen the row, and 'forest' averages independent trees.",
        step="boost",
    )
    max_bins: int = _for_bins(
        int,
        255,
        "The maximum number of bins of a numeric feature. Missing values get one more.",
        minimum=2,
        maximum=1024,
    )
    grow_policy: str = _choice(
        ("depthwise", "leafwise", "oblivious"),
        "The order of splitting. 'depthwise' splits every node of a level, 'leafwise' splits the best leaf first, and "
        "'oblivious' gives all nodes of a level the same split.",
        step="boost",
    )
    max_depth: int = _for_trees(
        int,
        6,
        "The maximum number of splits from root to leaf. 0 means no limit, and is the default for leaf-wise trees.",
        minimum=0,
    )
    max_leaves: int = _for_trees(
        int,
        0,
        "The maximum number of leaves of a leaf-wise tree, at least 2. Such trees get 63 by default. 0 means no limit.",
        minimum=0,
        maximum=131_072,
    )
    score_function: str = _choice(
        ("cosine", "l2"), "How the candidate splits of an oblivious tree are scored.", step="boost"
    )
    random_strength: float = _for_trees(
        float,
        0.0,
        "The amount of random noise that is added to the split scores of an oblivious tree.",
        minimum=0,
        maximum=1e6,
    )
    leaf_estimation_iterations: int = _for_trees(
        int,
        1,
        "The number of Newton steps for each leaf value. With several, a step that raises the loss is halved.",
        minimum=1,
        maximum=100,
    )
    reg_lambda: float = _for_trees(
        float, 1.0, "The L2 penalty on leaf values. With weights, the default is their typical value.", minimum=0
    )
    reg_alpha: float = _for_trees(float, 0.0, "The L1 penalty on leaf values.", minimum=0)
    min_info_gain: float = _for_trees(float, 0.0, "The gain that a split must exceed.", minimum=0)
    min_instances_per_node: int = _for_trees(
        int, 1, "The minimum number of rows in a child. Above 1, histograms cost about twice as much.", minimum=1
    )
    min_child_weight: float | None = _for_trees(
        float,
        None,
        "The minimum Hessian sum of a child. The default depends on the objective and the weights.",
        minimum=0,
    )
    max_delta_step: float | None = _for_trees(
        float,
        None,
        "The largest leaf value before the learning rate is applied. 0 means no limit. The default depends on the "
        "objective.",
        minimum=0,
    )
    sampling_method: str = _choice(
        ("uniform", "mvs", "goss", "bayesian", "poisson"),
        "How each tree's rows are sampled. A forest's default is 'poisson', the bootstrap.",
        step="boost",
    )
    subsampling_rate: float = _share(
        "The share of the rows that is sampled for each tree. Its default is 0.8 for MVS and 0.3 for GOSS."
    )
    goss_top_rate: float = _for_trees(
        float,
        0.2,
        "The share of the rows, those with the largest gradients, that GOSS always keeps.",
        minimum=0,
        maximum=1,
    )
    bagging_temperature: float = _for_trees(
        float,
        1.0,
        "The power to which Bayesian sampling raises its random weights. 0 makes them all equal.",
        minimum=0,
        maximum=10,
    )
    colsample_by_tree: float = _share("The share of the features that is sampled for each tree.")
    colsample_by_level: float = _share("The share of a tree's features that is sampled for each level.")
    colsample_by_node: float | None = _share(
        "The share of a level's features that is sampled for each node. A forest that classifies takes the square "
        "root of their number by default."
    )
    category_encoding: str = _choice(
        ("auto", "one_hot", "sets", "statistics"),
        "How a categorical feature is encoded. 'auto' chooses for each feature, by its number of values and their "
        "rows.",
    )
    max_categories: int = _setting(
        int,
        16_000_000,
        "The maximum number of values of a feature that has target statistics. The rarest are dropped.",
        minimum=1,
        maximum=16_000_000,
    )
    max_combinations: int = _for_statistics(
        int,
        16,
        "The maximum number of combinations of categorical features. 0 turns them off.",
        minimum=0,
        maximum=1000,
    )
    max_combination_size: int = _for_statistics(
        int, 3, "The maximum number of features in one combination.", minimum=1, maximum=8
    )
    max_combination_entries: int = _for_statistics(
        int,
        4_000_000,
        "The maximum number of values that the model keeps for all combinations together.",
        minimum=1,
        maximum=2**30,
    )
    derive_features: bool = _flag(
        "Whether the fit looks for features that trees cannot find: parts of the calendar, arithmetic on numbers, and "
        "numbers relative to their category. Unless it is set, a new fit does if it runs trials, and is not to be "
        "exportable to XGBoost or LightGBM.",
        step="load",
    )
    monotone_constraints: dict[str, int] | None = _for_trees(
        kinds.to_directions,
        None,
        "The features with which predictions may only rise (1) or only fall (-1).",
        takes="a mapping from features' names to 1 or -1",
    )
    interaction_constraints: list[list[str]] | None = _for_statistics(
        kinds.to_groups,
        None,
        "The groups of features that may appear together on a path from root to leaf. The unlisted features form one "
        "more group.",
        takes="a list of lists of features' names",
    )
    bin_borders: dict[str, list[float]] | None = _setting(
        kinds.to_borders,
        None,
        "The only thresholds at which the named features may be split.",
        takes=f"a mapping from features' names to lists of 1 to {kinds.MAX_BORDERS} finite numbers",
    )
    metrics: list[str] | None = _for_trees(
        kinds.to_metrics,
        None,
        "The metrics to measure after each round, on the validation rows or, if there are none, on the training rows.",
        takes=f"a list of {', '.join(kinds.METRICS)} or ndcg@k",
    )
    custom_metric: Callable[..., Any] | None = _for_bins(  # it needs the binned rows to keep their keys
        kinds.to_function,
        None,
        "A function that computes one more metric from labels, predictions and weights.",
        takes="a function",
    )
    early_stopping_rounds: int = _for_trees(
        int,
        0,
        "The fit stops after this many rounds without improvement, and keeps its best round. 0 turns this off.",
        minimum=0,
    )
    early_stopping_metric: str | None = _for_trees(
        kinds.to_stopping_metric,
        None,
        "The metric that early stopping watches. By default it is the first.",
        takes="a metric's name, or 'custom'",
    )
    validation_tol: float = _for_trees(
        float,
        0.0,
        "The share of its value by which a metric must change to count as an improvement in early stopping.",
        minimum=0,
    )
    refit: bool = _flag(
        "Whether to recompute the initial model's leaf values, instead of adding trees to it.", step="load"
    )
    refit_decay: float = _for_trees(
        float, 0.0, "The share of its old value that a refitted leaf keeps.", minimum=0, maximum=1
    )
    exportable_to: str | None = _setting(
        str,
        None,
        "A format that the model must be able to export to. The fit uses only what that format can hold, and drops "
        "category values with fewer than three rows.",
        choices=EXPORT_FORMATS,
    )
    device: str = _choice(
        ("auto", "cpu", "cuda"),
        "Where to compute. 'auto' takes a GPU if one is usable, and 'cuda' without one is an error.",
        affects_model=False,
    )
    seed: int = _for_statistics(
        int,
        0,
        "The seed of sampling, of score noise, and of the rows' order in target statistics and ordered boosting.",
    )
    max_memory_in_mb: int = _for_trees(
        int,
        2048,
        "The maximum memory for a worker's histograms. Those that do not fit are rebuilt, which does not change the "
        "model.",
        minimum=1,
        affects_model=False,
    )
    checkpoint_dir: str | None = _setting(
        kinds.to_location,
        None,
        "A folder in which to save the trees so far. A fit with the same rows and settings resumes from them.",
        takes="a path or URI",
        affects_model=False,
    )
    checkpoint_interval: int = _for_trees(
        int, 100, "The number of rounds between checkpoints.", minimum=1, affects_model=False
    )
    keep_checkpoints: bool = _flag(
        "Whether a fit that succeeds keeps its last two checkpoints, instead of deleting them.", affects_model=False
    )

    @property
    def only_evaluates(self) -> bool:
        """Whether the fit is a refit that keeps all values, and so only measures the model as it is."""
        return self.refit_decay == 1

    @property
    def samples_rows(self) -> bool:
        """Whether each tree gets a random sample, or random weights, of the rows."""
        return self.subsampling_rate < 1 or self.sampling_method in ("bayesian", "poisson")

    @property
    def randomizes_rows(self) -> bool:
        """Whether the fit needs a random number for each row, and therefore row keys."""
        return self.samples_rows or self.boosting_type == "ordered"


@dataclass(frozen=True)
class ClusterSettings:
    """The settings that only a fit through Spark has. None of them changes the model."""

    num_workers: int | None = _setting(
        int, None, "The number of training tasks. By default it is chosen to fit the cluster.", minimum=1
    )
    transport: str = _choice(
        ("auto", "nccl", "tcp"),
        "How workers add up histograms. 'auto' takes NCCL if it works and no two workers share a GPU, but not between "
        "hosts while Spark encrypts its network.",
    )
    worker_timeout: float = _setting(
        float,
        300.0,
        "The number of seconds that a worker may be silent before it counts as lost.",
        minimum=0,
        excludes_minimum=True,
    )
    max_retries: int = _setting(int, 2, "How many times a fit is tried again after it has lost a worker.", minimum=0)
    worker_host: str | None = _setting(
        kinds.to_host,
        None,
        "Where each worker listens for the others. By default this is its executor's address.",
        takes="a host name, an address, or a network such as '10.2.0.0/16'",
    )
    worker_ports: str | None = _setting(
        kinds.to_port_range,
        None,
        "The ports on which workers may listen, and the driver too if one is left over. By default any port is used.",
        takes="a port, or a range such as '7100-7110'",
    )
    direct_read: str = _choice(
        ("auto", "always", "never"),
        "Whether workers read Parquet files themselves. 'auto' does where that provably gives Spark's rows; "
        "'always' makes any other case an error.",
    )

    @property
    def ports(self) -> range:
        """The ports that workers may listen on. Port 0 stands for any free one."""
        return kinds.ports_of(self.worker_ports or "0")


NUM_THREADS = Spec(int, None, "CPU threads of a call without Spark. The default is one for each core.", minimum=1)


def specs(group: type) -> dict[str, Spec]:
    """Return the specs of `Settings` or `ClusterSettings`, by snake_case name."""
    return {setting.name: setting.metadata["spec"] for setting in fields(group)}


def recorded_values(settings: Settings) -> dict[str, Any]:
    """Return the settings that affect the model, by name. The model's metadata and the checkpoint key hold these."""
    return {name: getattr(settings, name) for name, spec in specs(Settings).items() if spec.affects_model}


def checked_encodings(name: str, encodings: Any) -> dict[str, str]:
    """Check a mapping from feature names to a `category_encoding`. `name` is the argument as the user spelled it."""
    if not isinstance(encodings, Mapping) or not all(isinstance(feature, str) for feature in encodings):
        raise SettingError(
            f"{name} must map features' names to encodings, as {{'shop': 'sets'}}, but is {encodings!r}."
        )
    spec = specs(Settings)["category_encoding"]
    return {feature: spec.checked(f"{name}[{feature!r}]", encoding) for feature, encoding in encodings.items()}


def camel_case(name: str) -> str:
    """Return the name of a setting's Spark Param, such as `maxMemoryInMB` for `max_memory_in_mb`."""
    first, *rest = name.split("_")
    return first + "".join("MB" if word == "mb" else word.capitalize() for word in rest)
