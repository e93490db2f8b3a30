"""From the names that transformers gives tensors in memory, which PEFT uses, to the stored ones."""

import re
from collections.abc import Callable, Collection

CONTAINERS = {"model", "transformer", "language_model", "backbone"}
"""They only hold the decoder, and vary with the class that was saved and with the release."""
LAYER = re.compile(
    r"(?P<stack>(.*?\.)??(?P<list>layers|h|blocks)\.)(?P<index>\d{1,9})\.(?P<rest>.+)"
)


def plain(name: str) -> str:
    """A name without its containers. A vision tower's keeps the tower's own name."""
    # transformers saves Kimi's layers as blocks.
    name = name.replace("language_model.model.blocks.", "layers.")
    kept = ".".join(part for part in name.split(".") if part not in CONTAINERS)
    return kept.replace("vision_tower.vision_model.", "vision_tower.").replace(
        ".block_sparse_moe.", ".mlp."
    )


class StoredNames:
    """`rename` turns a module's name in memory into its stored one, where more differs."""

    def __init__(self, stored: Collection[str], rename: Callable[[str], str] | None) -> None:
        self._stored, self._rename = stored, rename or (lambda module: module)
        self.by_plain: dict[str, list[str]] = {}
        for name in stored:
            self.by_plain.setdefault(plain(name), []).append(name)

    def renamed(self, name: str) -> str:
        module, dot, leaf = name.rpartition(".")
        return self._rename(module) + dot + leaf

    def find(self, name: str) -> str | None:
        """The one stored tensor that has this name in memory."""
        name = self.renamed(name)
        if name in self._stored:
            return name
        found = self.by_plain.get(plain(name), [])
        return found[0] if len(found) == 1 else None
