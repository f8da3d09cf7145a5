"""What imports what, and that an installed copy is whole."""

import ast
import graphlib
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

import attribution
import dictionaries
import graphs

ROOT = Path(__file__).parents[1]
PACKAGES = ("attribution", "dictionaries", "graphs")
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from attribution.cli import main; main()"


# Each package's parts, lowest first. A part may import those before it, and none after it.
PARTS = {
    "graphs": "schema analysis qk wording explanation io plots viewer why exports graph task server",
    "attribution": """inputs models engine features tracing interventions analysis run prompt_tracer tracer
        training walkthrough cli""",
}


def imports_of(path):
    """The dotted names that a file imports, inside functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imported_by(folder):
    return {name for path in (ROOT / folder).rglob("*.py") for name in imports_of(path)}


def modules_of(package):
    """Each module, with those of the same package that it imports."""
    paths = {".".join(p.relative_to(ROOT).with_suffix("").parts): p for p in (ROOT / package).rglob("*.py")}
    return {name: set(imports_of(path)) & paths.keys() for name, path in paths.items()}


@pytest.mark.parametrize("package", PACKAGES)
def test_no_import_runs_in_a_circle(package):
    modules = modules_of(package)
    assert any(modules.values())
    graphlib.TopologicalSorter(modules).prepare()


@pytest.mark.parametrize("package", PARTS)
def test_imports_run_one_way_between_a_packages_parts(package):
    parts = [*PARTS[package].split(), "__init__"]

    def rank(module):
        """A component words its own label, so those words stand with the schema."""
        return parts.index("schema" if module == "graphs.wording.labels" else module.split(".")[1])

    upwards = [
        (module, imported)
        for module, imports in modules_of(package).items()
        for imported in imports
        if rank(imported) > rank(module)
    ]
    assert upwards == []


def test_graphs_stands_alone():
    found = {name.split(".")[0] for name in imported_by("graphs")}
    assert "graphs" in found
    assert not found & {"attribution", "dictionaries", "torch"}


def test_dictionaries_borrows_only_the_atomic_write():
    borrowed = {name for name in imported_by("dictionaries") if name.startswith(("attribution", "graphs"))}
    assert {".".join(name.split(".")[:3]) for name in borrowed} == {"graphs.io.atomic"}
    assert modules_of("graphs")["graphs.io.atomic"] == set()


def test_scripts_use_the_public_api():
    ours = {name for name in imported_by("scripts") if name.split(".")[0] in PACKAGES}
    public = {f"{p.__name__}.{name}" for p in (attribution, dictionaries, graphs) for name in p.__all__}
    assert {"attribution"} <= ours <= {*PACKAGES, *public}


@pytest.mark.parametrize("package", [attribution, dictionaries, graphs])
def test_every_exported_name_is_a_class_or_a_function(package):
    assert [getattr(package, name).__name__ for name in package.__all__] == package.__all__


@pytest.mark.parametrize(
    "command",
    ["--help", "train --help", "explain", "info", "edges", "paths", "heads", "qk", "group", "features"],
)
@pytest.mark.sampled(2)
def test_help_and_reading_a_file_need_no_torch(gpt2, tmp_path, command):
    gpt2.graph.save(tmp_path / "g.h5")
    arguments = command.split() if "help" in command else [command, "g.h5"]
    if command == "features":
        arguments = [command, gpt2.dictionaries, "L1:f3"]
    if command == "qk":
        arguments += "--head {} --query {} --key {}".format(*gpt2.graph.stored_qk()[0]).split()
    result = subprocess.run(
        [sys.executable, "-c", WITHOUT_TORCH, *arguments], cwd=tmp_path, capture_output=True
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout


def test_dependencies_are_bounded_by_the_releases_that_are_tested():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = (line.split("==") for line in lines if "==" in line)
    tested = {canonicalize_name(name): Version(version) for name, version in pins}
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    for needed in map(Requirement, dependencies):
        version = tested[needed.name]
        assert version in needed.specifier and f"{version.major + 1}" not in needed.specifier
        assert f">={version.major}.{version.minor}" in map(str, needed.specifier)
        if needed.name in ("torch", "transformers", "accelerate", "sae-lens"):
            assert f"{version.major}.{version.minor + 1}" not in needed.specifier


def test_the_wheel_holds_every_module_and_nothing_else(tmp_path):
    source = shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "dicts")
    )
    build = f"from setuptools import build_meta; build_meta.build_wheel({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info" not in name}
    files = (path for package in PACKAGES for path in (ROOT / package).rglob("*"))
    assert packed == {
        path.relative_to(ROOT).as_posix()
        for path in files
        if path.suffix in (".py", ".pyi", ".typed", ".js", ".css")
    }
