"""The install line of each extra."""

import shlex
import tomllib
from pathlib import Path

from store.wording import install_line


def test_each_install_line_names_the_libraries_of_its_extra():
    text = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    extras = tomllib.loads(text)["project"]["optional-dependencies"]
    del extras["test"]
    for extra, requirements in extras.items():
        assert shlex.split(install_line(extra)) == ["pip", "install", *requirements]
