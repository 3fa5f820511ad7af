"""Run a script, unedited, with every jax.jit in it and in its libraries decorated.

A summary goes to standard error when it ends. With no script, a demo runs.
"""

import argparse
import os
import runpy
import sys

from jaxfuse._base.options import POLICIES, RULES, parse_options
from jaxfuse._command.everywhere import Step, decorate_every_jit


def main() -> None:
    parser = argparse.ArgumentParser("python -m jaxfuse", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--policy", choices=POLICIES, default="auto", help="who decides; auto by default")
    add("--rules", metavar="A,B", help=f"the rules to use, of {', '.join(RULES)}; all by default")
    add("--compare", action="store_true", help="at the end, time each step against plain JAX")
    add("--explain", action="store_true", help="at the end, print each step's report")
    add("script", nargs="?")
    add("arguments", nargs=argparse.REMAINDER, help="for the script")
    given = parser.parse_args()
    rules = None if given.rules is None else given.rules.replace(",", " ").split()
    try:
        options = parse_options(given.policy, rules, 2, None, None, 30)
    except ValueError as error:
        parser.error(f"argument --rules: {error}")
    if given.script is None:
        from jaxfuse import _demo

        return _demo.run(policy=given.policy, rules=rules)
    if not os.path.isfile(given.script):
        parser.error(f"there is no script {given.script!r}. Give the path of a Python file.")

    steps: list[Step] = []
    decorate_every_jit(options, steps)
    # From the original, since argparse drops a "--".
    sys.argv = sys.argv[sys.argv.index(given.script, 1) :]
    sys.path[: not sys.flags.safe_path] = [os.path.dirname(os.path.realpath(given.script))]
    try:
        runpy.run_path(given.script, run_name="__main__")
    finally:
        if not steps:
            print("jaxfuse: no jax.jit compiled a dot or a convolution.", file=sys.stderr)
        else:
            from jaxfuse._command import summary

            has_ended = isinstance(sys.exception(), SystemExit | None)
            summary.show(list(steps), given.explain, given.compare and has_ended)


if __name__ == "__main__":
    main()
