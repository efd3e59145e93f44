"""The test environment must have the versions that `pip install -r requirements.txt` gives users."""

import importlib.metadata
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def list_dependencies(requirement):
    """Returns the direct dependencies of the installed package, with those of the requested extras."""
    if requirement.name == PROJECT["name"]:
        return [Requirement(line) for extra in requirement.extras for line in PROJECT["optional-dependencies"][extra]]
    return [
        dependency
        for dependency in map(Requirement, importlib.metadata.requires(requirement.name) or ())
        if not dependency.marker
        or any(dependency.marker.evaluate({"extra": extra}) for extra in ("", *requirement.extras))
    ]


def collect_requirements(roots):
    """Returns `roots` and their transitive dependencies."""
    requirements, pending = set(), list(roots)
    while pending:
        requirement = pending.pop()
        if requirement not in requirements:
            requirements.add(requirement)
            pending += list_dependencies(requirement)
    return requirements


def allows_next_minor_version(requirement):
    installed = Version(importlib.metadata.version(requirement.name))
    return requirement.specifier.contains(f"{installed.major}.{installed.minor + 1}")


def test_test_extra_does_not_cap_runtime_dependencies():
    """If this fails, run the package that has the cap in its own environment, as .ci/run does with OpenVINO."""
    lines = [line.partition("#")[0] for line in (ROOT / "requirements.txt").read_text().splitlines()]
    runtime_roots = [Requirement(line) for line in lines if line.strip()]
    runtime_names = {canonicalize_name(requirement.name) for requirement in runtime_roots}
    test_requirements = collect_requirements([Requirement(f"{PROJECT['name']}[test]")])
    shared_requirements = [
        requirement
        for requirement in test_requirements - collect_requirements(runtime_roots)
        if canonicalize_name(requirement.name) in runtime_names
    ]
    assert any(requirement.name == "numpy" for requirement in shared_requirements)
    assert [str(requirement) for requirement in shared_requirements if not allows_next_minor_version(requirement)] == []
