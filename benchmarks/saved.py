"""Files of results: a line for the machine, then a line for each workload."""

import json
from pathlib import Path
from typing import Any

Results = dict[str, Any]


def read(path: Path) -> Results:
    machine, *rows = map(json.loads, path.read_text().splitlines())
    return machine | {"workloads": {row.pop("workload"): row for row in rows}}


def write(path: Path, results: Results) -> None:
    machine = {key: value for key, value in results.items() if key != "workloads"}
    rows = ({"workload": name, **_rounded(row)} for name, row in results["workloads"].items())
    path.write_text("".join(json.dumps(line) + "\n" for line in (machine, *rows)))


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(each) for key, each in value.items()}
    return round(value, 3) if isinstance(value, float) else value
