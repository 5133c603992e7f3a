"""Run the lessons, the tests and the benchmark on this device, and write one report.

Each part is a command with a process and a log of its own, and this process never opens the
device. Run it again to go on from where it stopped. It needs no Jupyter and no network.
"""

import argparse
import fnmatch
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from pallas_lab.show.display import STATIC, markdown_table
from pallas_scan.children import ChildFailed, run_python
from tools import ROOT, lessons

BENCHMARK_PARTS = 6
TIME_LIMIT = 540
NO_TESTS = 5  # pytest's exit status.
OPTIONAL = ("equinox", "mlxtend", "optax")
ENVIRONMENT = {STATIC: "1", "PALLAS_LAB_COMPILERS": "", "MPLBACKEND": "agg", "PYTHONUTF8": "1"}
DESCRIBE_HOST = """
import platform, jax, jaxlib, numpy, pallas_lab
print("- Device:", pallas_lab.current_device())
print("- Devices:", jax.device_count())
print("- Runtime:", *jax.devices()[0].client.platform_version.split())
print("- Versions:", ", ".join(f"{m.__name__} {m.__version__}" for m in (jax, jaxlib, numpy)))
print("- Python:", platform.python_version(), "on", platform.system(), platform.machine())
"""


def parts(root: Path, out: Path) -> dict[str, list[object]]:
    """By name, what each part gives to `python -m`. Some tests use no device."""
    found: dict[str, list[object]] = {}
    for path in lessons(root):
        found[f"lesson-{path.name[:2]}"] = ["tools.cells", path]
    for path in sorted((root / "tests").rglob("test_*.py")):
        folders = path.relative_to(root / "tests").parent.parts
        if not {"tools", "cards"} & set(folders):
            name = "-".join(["tests", *folders, path.stem.removeprefix("test_")])
            found[name] = ["pytest", path, "-q", "--tb=short", "-ra"]
    for k in range(1, BENCHMARK_PARTS + 1):
        share, folder = f"{k}/{BENCHMARK_PARTS}", out / "benchmark"
        found[f"benchmark-{k}"] = ["pallas_lab.bench", "--part", share, "--out", folder]
    return found


def _status(command: list[object], code: int, printed: str) -> str:
    """A lesson that needs an absent package is skipped, as is a file with no test to run."""
    lacks = re.search(r"(?m)^ModuleNotFoundError: No module named '(\w+)", printed)
    if command[0] == "tools.cells" and code == 1 and lacks and lacks[1] in OPTIONAL:
        return "skipped"
    if command[0] == "pytest" and code == NO_TESTS:
        return "skipped"
    return "failed" if code else "passed"


def run_part(command: list[object], log: Path, limit: float, root: Path) -> None:
    """Write the part's log, and then its result. One that is interrupted has no result."""
    start, words = time.monotonic(), [sys.executable, "-u", "-m", *map(str, command)]
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    variables = os.environ | ENVIRONMENT | {"PYTHONPATH": path}
    log.with_suffix(".json").unlink(missing_ok=True)
    try:
        with log.open("wb") as file:
            code = subprocess.call(
                words, stdout=file, stderr=file, cwd=root, env=variables, timeout=limit
            )
        status = _status(command, code, read(log))
    except subprocess.TimeoutExpired:
        code, status = None, "timed out"
    result = {"status": status, "exit status": code, "seconds": round(time.monotonic() - start)}
    log.with_suffix(".json").write_text(json.dumps(result))


def read(log: Path) -> str:
    return log.read_text("utf-8", "replace")


def result_of(log: Path) -> dict[str, object]:
    path = log.with_suffix(".json")
    return json.loads(path.read_text()) if path.exists() else {"status": "not run"}


def report(host: str, logs: dict[str, Path]) -> str:
    """Each part's result, what was interpreted or skipped, each failure, and the benchmark."""
    rows: list[tuple[object, ...]] = []
    sections, tables, joined = [], [], []
    for name, log in logs.items():
        result = result_of(log)
        if result["status"] == "not run":
            rows.append((name, "not run", "", ""))
            continue
        printed = read(log).strip()
        rows.append((name, result["status"], result["seconds"], printed.rpartition("\n")[2][:80]))
        if measured := re.findall(r"(?ms)^Measured on .*?(?=^Saved |\Z)", printed):
            tables += measured
            if "Still to run" not in printed:  # The last part to end joins those before it.
                joined = measured
        notes = dict.fromkeys(re.findall(r"(?m)^(?:Interpreted|Skipped|SKIPPED)\b.*", printed))
        if result["status"] != "passed":
            end = f"```text\n{printed[-3000:]}\n```"
            notes[f"Exit status {result['exit status']}. Its log ends:\n\n{end}"] = None
        if notes:
            sections += [f"## {name}", "\n".join(f"- {note}" for note in notes)]
    table = markdown_table(("Part", "Result", "Seconds", "Last line"), rows)
    benchmark = ["## Benchmark", *(joined or tables)] if tables else []
    return "\n\n".join(["# Device check", host, table, *sections, *benchmark]) + "\n"


def without_personal_paths(text: str, out: Path) -> str:
    folders = {
        Path.home(): "<home>",
        Path(tempfile.gettempdir()): "<temporary>",
        Path(sys.base_prefix): "<python>",
        Path(sys.prefix): "<python>",
        out: "<out>",
        ROOT: "<course>",
    }
    for folder in sorted(folders, key=lambda path: len(str(path)), reverse=True):
        if folder != folder.parent:
            pattern = r"[\\/]+".join(map(re.escape, re.split(r"[\\/]", str(folder))))
            text = re.sub(rf"{pattern}(?![\w-])", folders[folder], text)
    return re.sub(r"pytest-of-[^\\/\s]+", "pytest-of-<user>", text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m tools.device_check", description=__doc__)
    add = parser.add_argument
    add("--list", action="store_true", help="name the parts and what became of them, and stop")
    add("--part", nargs="+", default=["*"], metavar="NAME", help="such as lesson-05 or 'tests-*'")
    add("--again", action="store_true", help="also run the parts that already have a result")
    add("--limit", type=float, default=TIME_LIMIT, metavar="SECONDS", help="for each part")
    add("--out", type=Path, default="device-check", metavar="DIR", help="default: device-check")
    return parser


def _host(out: Path) -> str:
    """Describe the device, which must be that of any results already in the folder."""
    host = run_python("-c", DESCRIBE_HOST, environment=ENVIRONMENT, timeout=TIME_LIMIT).strip()
    path = out / "host.md"
    if path.exists() and read(path) != host:
        raise ValueError(f"{out} has results from another device or JAX. Choose another --out.")
    (out / "logs").mkdir(parents=True, exist_ok=True)
    path.write_text(host, "utf-8")
    return host


def main(arguments: Sequence[str] | None = None, root: Path = ROOT) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    out = options.out.resolve()
    commands = parts(root, out)
    logs = {name: out / f"logs/{name}.log" for name in commands}
    if options.limit <= 0:
        parser.error(f"--limit must be positive, got {options.limit}")
    for pattern in options.part:
        if not fnmatch.filter(commands, pattern):
            parser.error(f"no part is called {pattern}. See --list.")
    chosen = [name for name in commands if any(fnmatch.fnmatch(name, p) for p in options.part)]
    if options.list:
        print("\n".join(f"{name:40} {result_of(logs[name])['status']}" for name in chosen))
        return 0
    try:
        print(host := _host(out), flush=True)
    except (ChildFailed, OSError, ValueError) as error:
        parser.exit(2, f"Cannot start: {error}\n")
    for name in chosen:
        if options.again or result_of(logs[name])["status"] == "not run":
            run_part(commands[name], logs[name], options.limit, root)
        (out / "report.md").write_text(without_personal_paths(report(host, logs), out), "utf-8")
        print(f"{name:40} {result_of(logs[name])['status']}", flush=True)
    print(f"The report is {options.out / 'report.md'}")
    return int(any(result_of(logs[name])["status"] in ("failed", "timed out") for name in chosen))


if __name__ == "__main__":
    sys.exit(main())
