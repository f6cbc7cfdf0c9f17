"""Prints, quoted for a shell, what building megac and running it with the named extras or dependency groups needs."""

import shlex
import sys
import tomllib
from pathlib import Path

SETTINGS = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
GROUPS = {**SETTINGS["project"]["optional-dependencies"], **SETTINGS["dependency-groups"]}


def expand(requirement: str) -> list[str]:
    if not requirement.startswith("megac["):
        return [requirement]
    return [each for name in requirement[6:-1].split(",") for listed in GROUPS[name] for each in expand(listed)]


if __name__ == "__main__":
    base = SETTINGS["build-system"]["requires"] + SETTINGS["project"]["dependencies"]
    print(shlex.join(base + expand(f"megac[{','.join(sys.argv[1:])}]")))
