"""The oldest versions that pyproject.toml admits are the ones that `make test-floors` installs."""

import re
import tomllib

from packaging.requirements import Requirement
from packaging.version import Version

from support import ROOT


def test_each_floor_is_tested():
    pins = {}
    for file in ("constraints-floors.txt", "Makefile"):  # the Makefile's go in front of the others
        pins.update(re.findall(r"([\w-]+)==([\d.]+)", (ROOT / file).read_text("utf-8")))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    for requirement in map(Requirement, project["dependencies"] + project["optional-dependencies"]["serve"]):
        (floor,) = [clause.version for clause in requirement.specifier if clause.operator == ">="]
        assert Version(pins[requirement.name]) == Version(floor), requirement.name
