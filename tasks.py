"""Set up .venv and run the demo, the checks or the benchmarks, on Linux, macOS or Windows."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tomllib
from hashlib import sha256
from pathlib import Path

ROOT = Path(__file__).resolve().parent
# These tests also run without bounds checks, since that is the machine code that users run.
UNCHECKED_TEST_PATHS = (
    "tests/superpixels",
    "tests/geometry",
    "tests/nn/test_layers.py",
    "tests/nn/test_geo.py",
    "tests/graphs/test_features.py",
    "tests/datasets/test_duplicates.py",
    "tests/prediction/test_ood_detection.py",
    "tests/test_released.py",
)


def list_minimum_versions():
    """Return each dependency's lower bound in pyproject.toml as a pip constraint."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    requirements = project["dependencies"] + extras["video"] + extras["dask"]
    return [
        re.sub(r"(\[.*\])?>=", "==", requirement.partition(",")[0]) for requirement in requirements
    ]


def find_interpreter():
    """Return the interpreter for .python-version, which may differ from the running one."""
    version = (ROOT / ".python-version").read_text().strip()
    if sys.version.startswith(f"{version}."):
        return sys.executable
    advice = f"Install it, and run this file with it. On Windows: py -{version} tasks.py"
    return shutil.which(f"python{version}") or sys.exit(f"vgcn needs Python {version}. {advice}")


class Environment:
    """A virtual environment with the pinned, the oldest or the newest dependencies."""

    def __init__(self, versions):
        self.directory = ROOT / (".venv" if versions == "pinned" else f".venv-{versions}")
        self.bin_directory = self.directory / ("Scripts" if os.name == "nt" else "bin")
        if not self.bin_directory.exists():
            subprocess.run([find_interpreter(), "-m", "venv", self.directory], check=True)
        pinned = (ROOT / "constraints.txt").read_text().splitlines()
        constraints = {"pinned": pinned, "oldest": list_minimum_versions(), "newest": []}
        self.constraints = constraints[versions]

    def run(self, program, *arguments, **variables):
        command = [str(self.bin_directory / program), *map(str, arguments)]
        print("+", program, *arguments, flush=True)
        if status := subprocess.call(command, cwd=ROOT, env=os.environ | variables):
            sys.exit(status)

    def install(self, *arguments):
        """Run pip install, unless it already ran with the same requirements and arguments."""
        state = repr([(ROOT / "pyproject.toml").read_text(), self.constraints, arguments])
        stamp_file = self.directory / f".installed-{sha256(state.encode()).hexdigest()}"
        if not stamp_file.exists():
            pins_file = self.directory / "constraints.txt"
            pins_file.write_text("\n".join(self.constraints))
            self.run("python", "-m", "pip", "install", "--quiet", "-c", pins_file, *arguments)
            stamp_file.touch()


def run_demo(environment, arguments):
    environment.install("-e", ".")
    environment.run("vgcn", "demo", *arguments)


def run_tests(environment, arguments):
    """Run all checks, or only pytest if there are arguments or the versions are not pinned."""
    environment.install("-e", ".[dev]")
    pytest = "pytest", "-n", "2", "--dist", "loadfile"
    if arguments or environment.directory.name != ".venv":
        environment.run(*pytest, *arguments, OMP_NUM_THREADS="1")
        return
    environment.run("ruff", "check", ".")
    environment.run("ruff", "format", "--check", ".")
    environment.run("lint-imports", "--no-cache")
    environment.run("mypy")
    check_javascript()
    build_docs(environment, [])
    environment.run(*pytest, OMP_NUM_THREADS="1")
    environment.run(*pytest, *UNCHECKED_TEST_PATHS, OMP_NUM_THREADS="1", NUMBA_BOUNDSCHECK="0")


def check_javascript():
    """Lint and type-check the annotation app."""
    npm = shutil.which("npm") or sys.exit("Checking the JavaScript needs Node.js 26. Install it.")
    for arguments in (["ci", "--ignore-scripts", "--no-audit"], ["run", "check"]):
        print("+ npm", *arguments, flush=True)
        if status := subprocess.call([npm, *arguments], cwd=ROOT):
            sys.exit(status)


def build_docs(environment, arguments):
    environment.install("-e", ".[dev]")
    environment.run("mkdocs", *(arguments or ["build", "--strict"]))


def run_benchmarks(environment, arguments):
    environment.install("-e", ".[dev]")
    # fast-slic builds from source, and does not declare what its build needs.
    environment.install("cython", "setuptools", "wheel", "opencv-contrib-python-headless")
    environment.install("--no-build-isolation", "fast-slic")
    environment.run("python", "-m", "benchmarks", *arguments)


def run_gpu_checks(environment, arguments):
    """Run the GPU's tests and benchmarks. An argument is a local copy of Fashion-MNIST."""
    environment.install("-e", ".[dev]")
    environment.run("pytest", "tests/test_gpu.py", "tests/nn/test_gpu_kernels.py")
    environment.run("python", "-m", "benchmarks.gpu", *(arguments or ["fashion-mnist"]))


if __name__ == "__main__":
    tasks = {
        "demo": run_demo,
        "test": run_tests,
        "docs": build_docs,
        "bench": run_benchmarks,
        "gpu": run_gpu_checks,
    }
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other arguments go to the task.", allow_abbrev=False
    )
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--versions", choices=["pinned", "oldest", "newest"], default="pinned")
    parsed, task_arguments = parser.parse_known_args()
    tasks[parsed.task](Environment(parsed.versions), task_arguments)
