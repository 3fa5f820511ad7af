"""Choose the program to run: by buckets, by measurement, or by the policy alone."""

import jax
from jaxfuse._base.options import Options, disabled
from jaxfuse._cost.planner import Planner
from jaxfuse._engine import dispatch, tuning
from jaxfuse._engine.program import Outcome, Program
from jaxfuse._engine.rewrite import Setting, rewrite


def optimise(
    program: Program, options: Options, setting: Setting, explaining: bool = False
) -> Outcome:
    """While `explaining`, it records its reasons, and runs nothing."""
    if disabled():
        return Outcome(program.source, notes=["JAXFUSE_DISABLE is set, so it runs as written."])
    for axis, size in program.bucketed:
        if not jax.export.is_symbolic_dim(size) and axis.range_of(size) is None:
            where = f"Axis {axis.axis} of {axis.argument} has size {size}"
            return Outcome(
                program.source, notes=[f"{where}, outside every range: it runs as written."]
            )
    answers, notes = {}, []
    if options.policy == "measure":
        answers, note = tuning.answers_for(program, options, setting, may_run=not explaining)
        notes.append(note)
    plans = []
    for sizes in dispatch.guesses(program):
        planner = Planner(options, sizes, answers, explaining)
        plans.append((planner, rewrite(program.source, setting, planner)))
    groups = [group for planner, _ in plans for group in planner.groups]
    return Outcome(dispatch.choose_when_run(program, plans), groups, notes)
