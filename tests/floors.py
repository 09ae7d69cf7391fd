"""Print the lowest version of each dependency that pyproject.toml admits, as pip constraints."""

import re
import tomllib
from pathlib import Path

if __name__ == "__main__":
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    extras = [needs for name, needs in project["optional-dependencies"].items() if name != "test"]
    for need in [need for needs in (project["dependencies"], *extras) for need in needs]:
        name, floor = re.match(r"([\w-]+)>=([\d.]+)", need).groups()
        print(f"{name}=={floor}")
