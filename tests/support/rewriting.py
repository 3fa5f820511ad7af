"""Try one rule on one program."""

import jax
import jaxfuse
from checks import assert_same


def rewritten(rule, fn, **options):
    return jaxfuse.combine_parallel(fn, rules=[rule], **options)


def rules_used(fused, *args):
    return {group.rule for group in jaxfuse.explain(fused, *args).groups if group.merged}


def check(rule, fn, *args):
    fused = rewritten(rule, fn)
    assert_same(jax.jit(fused)(*args), jax.jit(fn)(*args))
    assert rule in rules_used(fused, *args)
