"""Trace a dot's operand back to the weight as it is stored."""

from jax.extend.core import JaxprEqn
from jaxfuse._base.compat import Atom
from jaxfuse._graph.builder import entries
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.primitives import JOINS, VIEWS

# What may lie between a stored weight and its dot: casts, scales, zero points and views.
_STEPS = ("convert_element_type", "mul", "div", "sub", "add", *VIEWS, *JOINS)
_MOST_STEPS = 8


def way_back(graph: Graph, value: Atom) -> tuple[Atom, list[JaxprEqn]]:
    """The stored weight, and the steps from there."""
    steps = []
    while len(steps) < _MOST_STEPS and (step := graph.producer(value, *_STEPS)):
        steps.insert(0, step)
        value = max(step.invars, key=lambda x: entries(graph.viewed(x)))
    return value, steps
