"""Run a script, unedited, with its jitted functions and loops rewritten into faster forms.

Compiled programs are kept for the next run. A summary goes to standard error when the script
ends, also on Ctrl-C. With no script, a demo runs.
"""

import argparse
import os
import sys

import jaxfuse
from jaxfuse._base.options import POLICIES, RULES, rule_names
from jaxfuse._command import script
from jaxfuse._command.ending import Ending
from jaxfuse._command.watching import enable


def main() -> None:
    parser = argparse.ArgumentParser("python -m jaxfuse", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add(
        "--compare",
        action="store_true",
        help="check and time against plain JAX, and give a verdict",
    )
    add("--calls", type=int, metavar="N", help="end once a step with dots has been called N times")
    add("--explain", action="store_true", help="add each step's report to the summary")
    add("--no-cache", action="store_true", help="keep no compiled programs between runs")
    keeping = "keep freed memory, which saves page faults but may raise the peak many times"
    add("--allocator", action=argparse.BooleanOptionalAction, default=False, help=keeping)
    add("--version", action="store_true", help="print the version")
    add("--policy", choices=POLICIES, default="auto", help="how rewrites are chosen")
    add("--rules", metavar="A,B", help=f"the rules to use, of {', '.join(RULES)}; all by default")
    add("--without", metavar="A,B", help="the rules to leave out")
    add("-m", action="store_true", help="the script is a module, as for python -m")
    add("script", nargs="?")
    add("arguments", nargs=argparse.REMAINDER, help="for the script")
    given = parser.parse_args()
    if given.version:
        return print(f"jaxfuse {jaxfuse.__version__}")
    if given.calls is not None and given.calls < 1:
        parser.error(f"argument --calls: it must be at least 1; got {given.calls}.")
    chosen = {"policy": given.policy}
    for option in "rules", "without":
        try:
            if (text := getattr(given, option)) is not None:
                chosen[option] = rule_names(option, text.replace(",", " ").split())
        except ValueError as error:
            parser.error(f"argument --{option}: {error}")
    if given.script is None:
        if given.m:
            parser.error("argument -m: give the name of a module.")
        from jaxfuse import _demo

        return _demo.run(**chosen)
    if not (given.m or os.path.isfile(given.script)):
        parser.error(
            f"there is no script {given.script!r}. Give a Python file, or -m and a module."
        )

    enable(compare=given.compare, cache=not given.no_cache, allocator=given.allocator, **chosen)
    # The script's arguments come from `sys.argv`, since argparse drops a "--".
    arguments = sys.argv[sys.argv.index(given.script, 1) :]
    try:
        with Ending(given.explain, given.calls):
            (script.run_module if given.m else script.run_file)(arguments)
    except script.NoSuchModule as error:
        parser.error(f"there is no module {str(error)!r} to run. Give its name, as for python -m.")


if __name__ == "__main__":
    main()
