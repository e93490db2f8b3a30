"""The forward pass of a source or a folder, one layer at a time.

torch and transformers load only with the modules that need them.
"""

from importlib.util import find_spec

from shardwright.errors import InputError


def require_transformers(purpose: str) -> None:
    for package in ("torch", "transformers", "greenlet"):
        if find_spec(package) is None:
            raise InputError(
                f"{purpose} needs {package}: run pip install '.[torch]' "
                "in a checkout of Shardwright"
            )
