"""Where a compiled program's time goes, by operation and by the user's line."""

import contextlib
import re
import tempfile
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.extend import core
from jax.extend.source_info_util import summarize
from jaxfuse._base import compat
from jaxfuse._base.compat import Jaxpr
from jaxfuse._base.reports.comparison import ProfileEntry
from jaxfuse._choose import describe
from jaxfuse._graph.mapping import with_each_eqn

PROFILED_SECONDS, MOST_CALLS = 0.2, 20
_LABEL = "jaxfuse_line_"
# These instructions only wait for the kernels inside them.
_CONTROL = re.compile(r" (while|call|conditional)\(")
# What XLA adds of its own accord has no label.
_UNLABELLED = "copy", None, "(added by the compiler)"
_CONTRACTIONS = {" dot(": "dot_general", " convolution(": "conv_general_dilated"}


class Profiler:
    """`jaxpr` is the given one, with a label on each equation that the compiler hands on."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self._labels: dict[tuple[str, str | None, str], int] = {}
        self._order: list[int] = []
        self.jaxpr = with_each_eqn(jaxpr, self._label)

    def function(self) -> Callable[..., Any]:
        """A function that runs `jaxpr`. The compilation cache ignores labels, but not its name."""

        def labelled(*args: Any) -> Any:
            return compat.evaluate(self.jaxpr, *args)

        labelled.__name__ += f"_{zlib.crc32(repr(self._order).encode())}"
        return labelled

    def entries(self, compiled: Any, call: Callable[[], Any]) -> tuple[ProfileEntry, ...]:
        """`call` runs `compiled`, which was made from `function()`."""
        kernels, labels = kernels_of(compiled), list(self._labels)
        spent: Counter[tuple[str, str]] = Counter()
        for name, nanoseconds in time_by_kernel(kernels, call).items():
            # The path runs from the outermost call to the operation itself.
            path = [labels[int(n)] for n in re.findall(rf"{_LABEL}(\d+)", kernels[name])]
            spent[_entry(kernels[name], path)] += nanoseconds
        total = spent.total()
        return tuple(ProfileEntry(*key, part / total) for key, part in spent.most_common() if part)

    def _label(self, eqn: core.JaxprEqn) -> core.JaxprEqn:
        key = eqn.primitive.name, describe.users_line(eqn), summarize(eqn.source_info)
        number = self._labels.setdefault(key, len(self._labels))
        self._order.append(number)
        names = eqn.source_info.name_stack.extend(f"{_LABEL}{number}")
        return eqn.replace(source_info=eqn.source_info.replace(name_stack=names))


def _entry(kernel: str, path: Sequence[tuple[str, str | None, str]]) -> tuple[str, str]:
    """The operation, and the user's line or else the library's."""
    operation, _, source = path[-1] if path else _UNLABELLED
    # A dot that has taken in a transpose goes by that one's label.
    operation = next((name for mark, name in _CONTRACTIONS.items() if mark in kernel), operation)
    return operation, next((line for _, line, _ in path[::-1] if line), source)


def kernels_of(compiled: Any) -> dict[str, str]:
    """For each instruction, the line that says most: a fused dot's, or else its own."""
    text = compiled.as_text()
    bodies = dict(re.findall(r"^%(\S+) .*\{\n((?:.+\n)+)", text, flags=re.M))
    kernels = {}
    for name, line in re.findall(r"%(\S+) = (.*)", text):
        if not _CONTROL.search(line):
            fused = "".join(bodies.get(body, "") for body in re.findall(r"calls=%([^,\s]+)", line))
            dots = re.findall(r".* (?:dot|convolution)\(.*", fused)
            named = [x for x in (*dots, line, *fused.splitlines()[::-1]) if "op_name=" in x]
            kernels[name] = (named or dots or [line])[0]
    return kernels


class Recording:
    """A profile of its `with` block, which is empty while another profile is being taken."""

    def __enter__(self) -> None:
        self._folder, self._planes, self.is_on = tempfile.TemporaryDirectory(), [], False
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0
        with contextlib.suppress(RuntimeError):
            jax.profiler.start_trace(self._folder.name, profiler_options=options)
            self.is_on = True

    def __exit__(self, *_: Any) -> None:
        with self._folder as folder:
            if self.is_on:
                jax.profiler.stop_trace()
                self._data = jax.profiler.ProfileData.from_file(
                    str(next(Path(folder).rglob("*.xplane.pb")))
                )
                self._planes = self._data.planes

    def by_kernel(self, kernels: Iterable[str]) -> dict[str, float]:
        """Nanoseconds."""
        return _shared((e for p in self._planes for line in p.lines for e in line.events), kernels)

    def by_operation(self, compiled: Any) -> dict[str, float]:
        """Shares, largest first, of a program that has no labels."""
        kernels, spent = kernels_of(compiled), Counter[str]()
        for name, nanoseconds in self.by_kernel(kernels).items():
            named = re.findall(r'op_name="[^"]*?([\w-]+)"', kernels[name])
            spent[_entry(kernels[name], [(x, None, "") for x in named])[0]] += int(nanoseconds)
        return {name: part / spent.total() for name, part in spent.most_common() if part}


def time_by_kernel(kernels: dict[str, str], call: Callable[[], Any]) -> Counter[str]:
    """Nanoseconds in a call."""
    recording, calls = Recording(), 0
    with recording:
        deadline = time.monotonic() + PROFILED_SECONDS
        while recording.is_on and (
            not calls or (calls < MOST_CALLS and time.monotonic() < deadline)
        ):
            jax.block_until_ready(call())
            calls += 1
    return Counter({name: int(time / calls) for name, time in recording.by_kernel(kernels).items()})


def _shared(events: Iterable[Any], kernels: Iterable[str]) -> dict[str, float]:
    """Each moment, divided among the kernels that run in it.

    An event of XLA:CPU only lasts while a kernel hands out its work. Another marks its end, but
    only after the kernels that follow on that thread, so those that are seen to run come first.
    """
    # A GPU's kernels are named for their instructions, without the dots.
    names = {name.replace(".", "_"): name for name in kernels}
    marks = []
    for event in events:
        if name := names.get(event.name.removeprefix("end: ").replace(".", "_")):
            if event.name.startswith("end: "):
                marks.append((event.start_ns, "ended", name))
            else:
                marks += [(event.start_ns, "began", name), (event.end_ns, "returned", name)]
    has_an_end = {name for _, mark, name in marks if mark == "ended"}
    seen: Counter[str] = Counter()
    unfinished: Counter[str] = Counter()
    spent, last = dict.fromkeys((name for *_, name in marks), 0.0), 0
    for now, mark, name in sorted(marks):
        for each in (running := seen or unfinished):
            spent[each] += (now - last) / len(running)
        last = now
        seen += Counter({name: {"began": 1, "returned": -1, "ended": 0}[mark]})
        if name in has_an_end:
            unfinished += Counter({name: {"began": 1, "returned": 0, "ended": -1}[mark]})
    return spent
