"""Other libraries' names for the parameters, for the hint about an unknown one.

docs/getting-started/migrating.md has both tables.
"""

import re
from collections.abc import Collection

from spark_gbdt.errors import suggestion

LIBRARIES = ("xgboost.spark", "SynapseML", "CatBoost", "MLlib")

# For each Param, its space-separated names in each library of LIBRARIES, except those that differ only in case style.
RENAMED = {
    "maxIter": ("n_estimators num_boost_round", "numIterations", "iterations", "numTrees"),
    "stepSize": ("learning_rate eta", "learningRate", "learningRate", ""),
    "objective": ("", "", "lossFunction", "lossType"),
    "customObjective": ("obj", "fobj", "", ""),
    "maxDepth": ("", "", "depth", ""),
    "maxLeaves": ("", "numLeaves", "", ""),
    "maxBins": ("max_bin", "maxBin", "borderCount", ""),
    "regLambda": ("lambda", "lambdaL2", "l2LeafReg", ""),
    "regAlpha": ("", "lambdaL1", "", ""),
    "minInfoGain": ("gamma min_split_loss", "minGainToSplit", "", ""),
    "minChildWeight": ("", "minSumHessianInLeaf", "", ""),
    "minInstancesPerNode": ("", "minDataInLeaf", "min_data_in_leaf min_child_samples", ""),
    "subsamplingRate": ("subsample", "baggingFraction", "subsample", ""),
    "samplingMethod": ("", "", "bootstrapType", "bootstrap"),
    "gossTopRate": ("", "topRate", "", ""),
    "colsampleByTree": ("", "featureFraction", "", ""),
    "colsampleByLevel": ("", "", "rsm", ""),
    "colsampleByNode": ("", "featureFractionByNode", "", "featureSubsetStrategy"),
    "classWeights": (
        "scale_pos_weight",
        "isUnbalance",
        "classWeightsList classWeightsMap autoClassWeights scalePosWeight",
        "",
    ),
    "quantileProbabilities": ("quantile_alpha", "", "", ""),
    "variancePower": ("tweedie_variance_power", "tweedieVariancePower", "", ""),
    "huberDelta": ("huber_slope", "", "", ""),
    "truncationLevel": ("lambdarank_num_pair_per_sample", "maxPosition", "", ""),
    "vectorLeaves": ("multi_strategy", "", "", ""),
    "categoryEncoding": ("max_cat_to_onehot", "maxCatToOnehot", "oneHotMaxSize", ""),
    "maxCombinationSize": ("", "", "max_ctr_complexity", ""),
    "binBorders": ("", "", "inputBorders", ""),
    "metrics": ("eval_metric", "metric evalAt", "evalMetric", ""),
    "earlyStoppingRounds": ("", "earlyStoppingRound", "odWait", ""),
    "validationTol": ("", "improvementTolerance", "", ""),
    "seed": ("random_state", "baggingSeed featureFractionSeed", "randomSeed", ""),
    "device": ("use_gpu", "", "task_type", ""),
    "checkpointDir": ("", "", "saveSnapshot snapshotFile", ""),
    "checkpointInterval": ("", "", "snapshotInterval", ""),
    "initialModel": ("xgb_model", "modelString", "init_model", ""),
    "inputCols": ("features_cols", "", "", ""),
    "categoricalCols": ("feature_types", "categoricalSlotNames categoricalSlotIndexes", "cat_features", ""),
    "weightCol": ("sample_weight", "", "", ""),
    "offsetCol": ("base_margin_col base_margin", "initScoreCol", "baselineCol", ""),
    "queryCol": ("qid_col qid", "", "groupIdCol", ""),
    "timeCol": ("", "", "timestampCol hasTime", ""),
    "validationIndicatorCol": ("eval_set", "", "eval_set", ""),
    "shapCol": ("pred_contrib_col", "featuresShapCol", "", ""),
    "leafCol": ("", "leafPredictionCol", "", ""),
    "numTreesToUse": ("iteration_range", "", "", ""),
    "numWorkers": ("", "numTasks", "sparkPartitionCount", ""),
    "workerTimeout": ("", "timeout", "connectTimeout workerInitializationTimeout", ""),
    "workerPorts": ("", "defaultListenPort driverListenPort", "workerListeningPort trainingDriverListeningPort", ""),
    "maxRetries": ("", "", "workerMaxFailures", ""),
}

# Other libraries' names that have no counterpart here, and why. A Param in backticks is respelled for the caller's API.
ABSENT = {
    "alpha": "For XGBoost's, set `regAlpha`. For LightGBM's, set `quantileProbabilities` or `huberDelta`",
    "missing useMissing zeroAsMissing nanMode": "Null and NaN are missing, and nothing else is. Replace a marker with "
    "null first",
    "enable_categorical": "Strings are categorical as they are. Name other such columns in `categoricalCols`",
    "max_cat_threshold catSmooth catl2 minDataPerGroup": "Splits on categories have no setting but `categoryEncoding`",
    "feature_names slotNames": "Features take their columns' names, or those in a Vector's ML metadata",
    "ignoredFeaturesNames ignoredFeaturesIndices": "Leave those columns out of `inputCols`",
    "feature_weights featureWeightsList featureWeightsMap": "Features have no weights",
    "tree_method impurity leafEstimationMethod": "Splits are always found on histograms of gradients and Hessians",
    "booster dropRate maxDrop skipDrop uniformDrop xGBoostDartMode": "There is no DART and no linear booster",
    "num_parallel_tree": "Forests are not boosted. For a plain one, set `boostingType` to 'forest'",
    "base_score boostFromAverage": "A fit starts from the constant with the least loss. `offsetCol` shifts the margins",
    "baggingFreq samplingFrequency": "Rows are drawn anew for each tree",
    "otherRate": "GOSS draws `subsamplingRate` of the rows in all, of which `gossTopRate` have the largest gradients",
    "minWeightFractionPerNode": "Set `minChildWeight`, which is a sum of Hessians and not a share",
    "binSampleCount samplingMode samplingSubsetSize featureBorderType": "Bins are cut at the quantiles of all rows",
    "useBestModel odType": "With `earlyStoppingRounds`, a fit always keeps its best round",
    "num_class classesCount maxNumClasses": "The classes are found in the labels",
    "importance_type": "Pass the kind to the booster's feature_importance",
    "deterministic": "The same rows always give the same model",
    "enable_sparse_data_optim isEnableSparse matrixType": "Sparse input stays sparse by itself",
    "n_jobs nthread numThreads threadCount": "A Spark worker uses its share of the executor's cores",
    "force_repartition repartition_random_shuffle repartitionByGroupingColumn": "Rows may lie in any partitions",
    "useBarrierExecutionMode useSingleDatasetMode dataTransferMode numBatches parallelism launch_tracker_on_driver "
    "coll_cfg cacheNodeIds": "Workers always run as one stage, and each holds its own rows",
    "verbosity verbose loggingLevel": "Set the level of the 'spark_gbdt' logger",
    "arbitrary_params_dict passThroughArgs validate_parameters": "Every setting is a parameter, and is checked",
}

# The arguments of `train` that are not settings, by the Param that does their job.
TRAIN_ARGUMENTS = {
    "inputCols": "features",
    "featuresCol": "features",
    "categoricalCols": "categorical",
    "columnEncodings": "column_encodings",
    "labelCol": "label",
    "weightCol": "weight",
    "offsetCol": "offset",
    "queryCol": "query",
    "timeCol": "time",
    "groupCol": "group",
    "validationIndicatorCol": "validation",
    "initialModel": "initial_model",
}
_THREADS = ("njobs", "nthread", "numthreads", "threadcount")


def parameter_hint(name: str, known: Collection[str]) -> str:
    """Return a hint to append to the error about an unknown parameter.

    `known` are a Spark stage's Params, or the settings of `train`.
    """
    ours = {_normalize(spelling): spelling for spelling in known}
    in_spark = "max_iter" not in known
    if in_spark:
        ours = {_normalize(argument): param for param, argument in reversed(TRAIN_ARGUMENTS.items())} | ours
        ours = {key: param for key, param in ours.items() if param in known}
    else:
        for spark_name, argument in TRAIN_ARGUMENTS.items():
            ours[_normalize(spark_name)] = ours[_normalize(argument)] = argument
        ours |= dict.fromkeys(_THREADS, "num_threads")
    key = _normalize(name)
    param = _find_param(name)
    if our_name := ours.get(key) or ours.get(_normalize(param or "")):
        return f" Did you mean {our_name!r}?"
    for their_names, reason in ABSENT.items():
        if key in _normalize(their_names).split():
            return " " + re.sub(r"`(\w+)`", lambda found: ours.get(_normalize(found[1]), found[1]), reason) + "."
    if param := param or next((param for param in RENAMED if _normalize(param) == key), None):
        if in_spark:
            return f" Set {param!r} on the {'model' if param == 'numTreesToUse' else 'estimator'}."
        return f" Only the Spark stages have that, as {param!r}."
    return suggestion(name, ours.values())


def attribute_hint(name: str, attributes: Collection[str]) -> str:
    """Return a hint for an unknown attribute that is another library's setter, getter or Param.

    Examples are `setLearningRate`, and the Param in `addGrid(model.learning_rate)`.
    """
    verb = name[:3] if re.match("[gs]et[A-Z]", name) else ""
    param = _find_param(name.removeprefix(verb)) or ""
    our_name = verb + param[:1].upper() + param[1:] if verb else param
    return f" Did you mean {our_name!r}?" if param and our_name in attributes else ""


def _find_param(name: str) -> str | None:
    """Return the Param that another library calls `name`, or None."""
    key = _normalize(name)
    return next((param for param, theirs in RENAMED.items() if key in _normalize(" ".join(theirs)).split()), None)


def _normalize(name: str) -> str:
    return name.replace("_", "").lower()
