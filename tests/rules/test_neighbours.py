"""Every rule keeps the promises on its examples, and on their neighbours.

By default, each example has a seeded sample of them. `--all-neighbours` tries them all.
"""

import random

import jax
import pytest
from neighbours.examples import EXAMPLES, LINES
from neighbours.inputs import filled
from neighbours.trying import FIRED, UNPACKED, alone, decorated, tried
from neighbours.variations import Neighbour, neighbours_of
from rewriting import rules_used
from seeds import FIRST

# Of each example's neighbours: at its small sizes, and at its real ones.
SAMPLES = {False: 6, True: 2}


def pytest_generate_tests(metafunc):
    if "neighbour" not in metafunc.fixturenames:
        return
    chosen, takes_all = [], metafunc.config.getoption("--all-neighbours")
    for name, example in EXAMPLES.items():
        for is_real, count in SAMPLES.items():
            found = neighbours_of(example, is_real, FIRST)
            chosen += found if takes_all else random.Random(f"{name} {FIRST}").sample(found, count)
    metafunc.parametrize("neighbour", chosen, ids=str)


def test_a_neighbour_keeps_the_promises(neighbour, record_property):
    record_property("rule", f"{neighbour.example.rule.name} in {neighbour.example.rule.module}")
    record_property("outcome", tried(neighbour, FIRST))
    # Thousands of programs would use up the process's memory maps.
    if random.Random(str(neighbour)).random() < 0.02:
        jax.clear_caches()


@pytest.mark.parametrize("rule", LINES, ids=lambda rule: rule.module)
def test_every_line_of_the_table_has_an_example(rule):
    assert any(example.rule == rule for example in EXAMPLES.values())


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_is_rewritten_when_its_rule_is_named_alone(name):
    neighbour = Neighbour(EXAMPLES[name], is_real=True)
    rule, (fn, inputs) = neighbour.example.rule, neighbour.program
    fused, arguments = decorated(neighbour, fn, args := filled(inputs), rules=alone(rule))
    assert rule.name in rules_used(fused, *arguments(*args))


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.parametrize("is_real", [True, False], ids=["defaults", "alone and rigged"])
def test_an_example_is_rewritten_and_keeps_the_values(name, is_real):
    assert tried(Neighbour(EXAMPLES[name], is_real), FIRST) == FIRED


# A backward pass needs the whole of a huge value, a widened weight or looked-up rows a second time.
NOT_PROVOKED = {"grad": {"long_attention", "quantised", "half_precision", "messages"}}
NOT_PROVOKED["checkpoint"] = {"quantised"}
# JAX cannot differentiate a while loop. In a scan it splits a join, and may hoist constants itself.
for setting in NOT_PROVOKED:
    NOT_PROVOKED[setting] |= {"solver", "joined_cell", "factored_weight"}
    NOT_PROVOKED[setting] |= {"example_solvers_with_a_history"}
# The derivative of a running maximum is another scan, and an activation's mask keeps its shape.
NOT_PROVOKED["grad"] |= {"example_drawdown", "example_running_totals", "example_flattened"}
NOT_PROVOKED["checkpoint"] |= {"example_drawdown", "example_running_totals"}
# In a gradient, the same rule's line for padding gets there first.
NOT_PROVOKED["grad"] |= {"last_token"}
# A quantile's derivative needs the places from an unstable sort.
NOT_PROVOKED["grad"] |= {"example_quantiles"}
# These are for few rows, or for a dot with no batch.
NOT_PROVOKED["vmap"] = {"chain", "tied_head", "fixed_keys", "scanned_layers", "indexed_layers"}
NOT_PROVOKED["vmap"] |= {"long_attention", "over_two_axes", "sums_of_runs"}
# A loop maps its memory once for all steps, and inside it a convolution is as slow unrolled.
NOT_PROVOKED["scan"] = {"long_attention", "few_convolutions", "example_collocation_points"}
# In a loop, these go to the same rule's line for loops.
NOT_PROVOKED["scan"] |= {"many_solves", "many_gaussians", "many_frames", "mixture_density"}


@pytest.mark.parametrize("name", UNPACKED)
@pytest.mark.parametrize("setting", ["grad", "checkpoint", "vmap", "scan"])
def test_an_example_is_rewritten_under_a_transformation(name, setting):
    outcome = tried(Neighbour(EXAMPLES[name], is_real=False, transformation=setting))
    assert outcome == FIRED or name in NOT_PROVOKED[setting]
