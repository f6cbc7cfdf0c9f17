"""The example scripts as modules: `from megac.examples import pretrain_gpt`."""

from pathlib import Path

# An installed package contains the scripts. In a checkout they are in examples/, beside the package.
_INSTALLED = Path(__file__).with_suffix("")
__path__ = [str(_INSTALLED if _INSTALLED.is_dir() else Path(__file__).parents[1] / "examples")]
