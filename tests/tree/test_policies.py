"""Leaf-wise, oblivious and ordered trees, Newton steps and deep trees."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import scipy.optimize
import scipy.special

from spark_gbdt import Booster, train
from spark_gbdt.ensemble.packing import pack
from spark_gbdt.training import rounds
from spark_gbdt.utils.arrays import to_host
from tests.fitting import loss
from tests.tables import PARITY_CASES
from tests.tree.reference_policies import LeafwiseReference, ObliviousReference
from tests.tree.test_against_reference import LABELS, RULES, UNSCALED, features_and_signal

OBLIVIOUS_RULES = [rules for rules in RULES if rules != "row counts"]


def assert_equal_trees(booster, reference, matrix):
    forest, nodes = booster._contents.forest, [node for tree in reference.trees for node in tree.level_order()]
    assert forest.features.tolist() == [node.feature for node in nodes]
    assert forest.thresholds.tolist() == pytest.approx([node.threshold for node in nodes], abs=1e-6)
    assert forest.values[:, 0] == pytest.approx([node.value for node in nodes], abs=2e-5)
    assert booster.predict(matrix, output="margin") == pytest.approx(reference.margins(matrix).squeeze(), abs=1e-4)


@pytest.mark.parametrize("objective", LABELS)
@pytest.mark.parametrize(
    ("leaves", "depth", "rules"),
    [(2, 0, "plain"), (13, 0, "l1 and gain"), (40, 0, "no penalty"), (20, 5, "plain"), (300, 0, "row counts")],
)
@pytest.mark.sampled(5)
def test_leafwise_trees_equal_those_grown_one_split_at_a_time(objective, leaves, depth, rules, device):
    matrix, signal = features_and_signal(4000, seed=1)
    weight = np.random.default_rng(2).uniform(0.2, 3, 4000)
    arguments = {"objective": objective, "weight": weight, "categorical": [3], "max_iter": 2, "max_leaves": leaves}
    label, arguments = LABELS[objective](signal), arguments | UNSCALED | RULES[rules]
    booster = train(matrix, label, **arguments, grow_policy="leafwise", max_depth=depth, device=device)
    assert_equal_trees(booster, LeafwiseReference(matrix, label, **arguments, max_depth=depth or 99), matrix)
    assert booster._contents.forest.tree_sizes.max() <= 2 * leaves - 1


def test_a_weak_split_is_made_before_the_strong_ones_under_it(device):
    """Parity of five bits, but for a trace: every split waits on a worse one, and many gains are equal."""
    bits = (np.arange(32 * 40)[:, None] >> np.arange(5) & 1).astype(float)
    label = bits.sum(axis=1) % 2 + bits @ [0.05, 0.04, 0.03, 0.02, 0.01]
    for leaves in (3, 7, 12, 31):
        arguments = {"objective": "squared", "max_iter": 1, "max_leaves": leaves, "reg_lambda": 0}
        forest = train(bits, label, **arguments, grow_policy="leafwise", device=device)._contents.forest
        (tree,) = LeafwiseReference(bits, label, **arguments, max_depth=99).trees
        expected = sorted(node.gain for node in tree.level_order() if node.children)
        assert sorted(forest.gains[forest.features >= 0]) == pytest.approx(expected, rel=1e-3)


def small_problem():
    matrix, signal = features_and_signal(1500, seed=4, levels=12)
    matrix[:, 3] %= 9
    return matrix, signal, np.random.default_rng(2).uniform(0.2, 3, 1500)


@pytest.mark.parametrize("objective", LABELS)
@pytest.mark.parametrize("score", ["l2", "cosine"])
@pytest.mark.parametrize("rules", OBLIVIOUS_RULES)
@pytest.mark.sampled(5)
def test_oblivious_trees_equal_the_references(objective, score, rules, device):
    matrix, signal, weight = small_problem()
    arguments = {"objective": objective, "weight": weight, "categorical": [3], "max_iter": 2, "max_depth": 4}
    label, arguments = LABELS[objective](signal), arguments | UNSCALED | RULES[rules] | {"score_function": score}
    booster = train(matrix, label, **arguments, grow_policy="oblivious", device=device)
    assert_equal_trees(booster, ObliviousReference(matrix, label, **arguments), matrix)
    assert booster._compiled.packed.is_oblivious


@pytest.mark.parametrize("score", ["l2", "cosine"])
@pytest.mark.sampled(2)
def test_ordered_trees_equal_the_references(score, device, monkeypatch):
    matrix, label, weight = small_problem()
    keys, row_states = [], rounds.allocate_row_states
    monkeypatch.setattr(
        rounds,
        "allocate_row_states",
        lambda blocks, *rest: keys.append(to_host(blocks[0].keys)) or row_states(blocks, *rest),
    )
    arguments = {"objective": "squared", "weight": weight, "max_iter": 5, "max_depth": 3, "score_function": score}
    arguments |= UNSCALED | {"step_size": 0.5}
    booster = train(matrix, label, **arguments, grow_policy="oblivious", boosting_type="ordered", device=device)
    assert_equal_trees(booster, ObliviousReference(matrix, label, **arguments, places=keys[0] / 2.0**64), matrix)
    assert booster.fingerprint() != train(matrix, label, **arguments, grow_policy="oblivious").fingerprint()


def test_noise_changes_early_splits_by_the_seed_and_then_fades():
    matrix, label, _ = small_problem()

    def roots(**settings):
        forest = train(matrix, label, grow_policy="oblivious", max_depth=1, step_size=1, max_iter=1, **settings)
        return forest._contents.forest.features[0]

    assert len({roots(seed=seed) for seed in range(6)}) == 1
    assert len({roots(seed=seed, random_strength=1) for seed in range(6)}) == 1
    assert len({roots(seed=seed, random_strength=30) for seed in range(12)}) > 2
    noisy, plain = (
        train(matrix, label, grow_policy="oblivious", max_depth=2, step_size=0.5, max_iter=80, random_strength=strength)
        for strength in (30, 0)
    )
    assert loss("squared", label, noisy.predict(matrix)) < 1.1 * loss("squared", label, plain.predict(matrix))


@pytest.mark.parametrize("case", ["oblivious", "ordered", "ordered and sparse"])
def test_the_oblivious_predictor_equals_the_general_one(case, device):
    table, arguments = PARITY_CASES[case]
    booster = train(table, **arguments, device="cpu")
    general = Booster.from_bytes(booster.to_bytes())
    assert general._compiled.packed.is_oblivious
    general._compiled.packed = replace(general._compiled.packed, is_oblivious=False)
    assert booster.predict(table, device=device).tobytes() == general.predict(table, device=device).tobytes()


@pytest.mark.parametrize("field", ["thresholds", "features", "missing_goes_left", "categories"])
def test_a_tree_that_differs_in_one_node_is_not_oblivious(field):
    table, arguments = PARITY_CASES["oblivious"]
    contents = train(table, **arguments, device="cpu")._contents
    forest, changed = contents.forest, getattr(contents.forest, field).copy()
    is_chosen = (
        (forest.features >= 0) & (forest.left_children > 1) & ((forest.category_counts > 0) == (field == "categories"))
    )
    node = np.flatnonzero(is_chosen)[-1]
    place = forest.category_counts[:node].sum() if field == "categories" else node
    changed[place] = not changed[place]
    assert not pack(replace(contents, forest=replace(forest, **{field: changed}))).is_oblivious


@pytest.mark.parametrize("penalties", [{"reg_lambda": 0}, {"reg_lambda": 3, "reg_alpha": 2}, {"max_delta_step": 1.5}])
@pytest.mark.parametrize("classes", [2, 3])
def test_newton_steps_reach_each_leafs_least_loss(penalties, classes, device):
    """A rare class, so that one step from the base rate overshoots by far in the leaf that has most of it."""
    random = np.random.default_rng(0)
    group, weight = (random.random(20_000) < 0.01) * 1.0, random.uniform(0.5, 2, 20_000)
    label = np.where(random.random(20_000) < np.where(group, 0.7, 0.002), 0, random.integers(1, classes, 20_000))
    settings = (
        {"objective": "softmax" if classes > 2 else "logistic", "max_iter": 1, "step_size": 1} | UNSCALED | penalties
    )
    booster = train(group[:, None], label, weight=weight, leaf_estimation_iterations=12, device=device, **settings)
    forest = booster._contents.forest
    base = forest.base_margins.astype(np.float64)
    logit, has_class = (base[0] - scipy.special.logsumexp(base[1:]), label == 0) if classes > 2 else (base[0], label)
    for leaf in (0, 1):

        def penalised(value, rows=group == leaf):
            losses = np.logaddexp(0, np.where(has_class[rows], -1, 1) * (logit + value))
            return (
                weight[rows] @ losses
                + penalties.get("reg_lambda", 1) * value**2 / 2
                + penalties.get("reg_alpha", 0) * abs(value)
            )

        limit = penalties.get("max_delta_step", 30)
        best = scipy.optimize.minimize_scalar(penalised, bounds=(-limit, limit), method="bounded").x
        assert forest.values[1 + leaf, 0] == pytest.approx(best, abs=2e-3)


def test_more_newton_steps_never_raise_the_loss():
    random = np.random.default_rng(0)
    matrix = random.normal(size=(20_000, 2))
    label = random.random(20_000) < np.where(matrix[:, 0] > 2.3, 0.6, 0.001)
    settings = {"max_iter": 1, "step_size": 1, "reg_lambda": 0, "max_depth": 2, "min_child_weight": 0.1}
    margins = [
        train(matrix, label, leaf_estimation_iterations=steps, **settings).predict(matrix, output="margin")
        for steps in range(1, 8)
    ]
    losses = [np.logaddexp(0, np.where(label, -margin, margin)).mean() for margin in margins]
    assert np.all(np.diff(losses) <= 1e-7) and losses[-1] < losses[0] / 3


@pytest.mark.parametrize(
    "case", ["no depth limit", "counted rows", "leaf-wise", "oblivious", "ordered", "sparse", "forest"]
)
@pytest.mark.parametrize("slots", [1, 5])
@pytest.mark.sampled(5)
def test_the_cap_on_histograms_does_not_change_the_model(case, slots, device, monkeypatch):
    table, arguments = PARITY_CASES[case]
    expected = train(table, **arguments, device="cpu")
    monkeypatch.setattr("spark_gbdt.tree.histogram_pool.compute_capacity", lambda *_: slots)
    assert train(table, **arguments, device=device).to_bytes() == expected.to_bytes()


def test_a_deep_tree_keeps_to_the_cap():
    matrix = np.random.default_rng(0).random((30_000, 16), np.float32)
    label = np.sin(20 * matrix).sum(axis=1)
    train(matrix[:99], label[:99], max_iter=1, device="cpu")
    tracemalloc.start()
    booster = train(matrix, label, max_iter=1, max_depth=20, reg_lambda=0, max_memory_in_mb=8, device="cpu")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (
        booster._contents.forest.tree_sizes[0] > 20_000 and peak_bytes < 60e6
    )  # a histogram for each split would take 650 MB
