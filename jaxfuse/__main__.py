"""Run a script, unedited, with every jax.jit in it and in its libraries decorated.

A summary goes to standard error when it ends. With no script, a demo runs.
"""

import argparse
import os
import sys

from jaxfuse._base.options import POLICIES, RULES, parse_options
from jaxfuse._command import script
from jaxfuse._command.watching import Watcher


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

    with Watcher(options, given.explain, given.compare):
        # From the original, since argparse drops a "--".
        script.run(sys.argv[sys.argv.index(given.script, 1) :])


if __name__ == "__main__":
    main()
