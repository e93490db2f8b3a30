"""PEFT's arithmetic on whole tensors, in float64. It shares no code with the conversion's merge."""

import math
import re

import torch
from torch import Tensor

from shardwright.verification.references.contract import Arrays
from shardwright.verification.references.torch_math import tensor

TOKEN_TABLE = re.compile(r"(.*\.)?(shared|embed_tokens|wte|lm_head)\.weight")
ADDITIONS = re.compile(r"(?<![^.])(_orig_mod|module|_\w+_wrapped_module|token_adapter)\.")
ADAPTER_NAME = re.compile(
    r"(\.lora_\w+|\.trainable_tokens_delta|\.modules_to_save(?=\.[^.]+\.))\.(?!weight$|bias$)[^.]+"
)
ROWS = ".trainable_tokens_delta"


def spellings(name: str, root: str) -> list[str]:
    """A model that was saved without its head lacks the first part of each name."""
    names = (name, name.replace(".mlp.", ".block_sparse_moe."))
    return [root + spelled for n in names for spelled in (n, n.partition(".")[2])]


class Adapter:
    """Its methods take names as transformers has them, and return what PEFT would compute with."""

    def __init__(self, arrays: Arrays, root: str) -> None:
        self._arrays, self._root, self._config = arrays, root, arrays.source.config
        self._keys: dict[str, str] = {}
        self._shared: list[str] = []
        copies = tuple(self._config.get("modules_to_save") or ())
        for key in arrays.source.tensors:
            name = ADDITIONS.sub("", key).replace("base_model.model.", "")
            name = ADAPTER_NAME.sub(r"\1", name).replace("_vector.weight", "_vector")
            is_copy = ".modules_to_save." in name or name.removesuffix(".weight").endswith(copies)
            is_original = ".original_module." in name
            name = re.sub(r"\.(modules_to_save|original_module)\.", ".", name)
            name = re.sub(r"(\.base_layer)+(?=\.(?!lora_)\w+$)", "", name)
            if not is_original or name not in self._keys:
                self._keys[name] = key
            # PEFT loads a table in place, which its ties follow, unless it was trained as a copy.
            if TOKEN_TABLE.fullmatch(name) and not is_copy:
                self._shared.append(key)
        self._rows = [name.removesuffix(ROWS) for name in self._keys if name.endswith(ROWS)]

    def find(self, name: str) -> str | None:
        return next((n for n in spellings(name, self._root) if n in self._keys), None)

    def vocab_size(self, stored: int) -> int:
        tables = [key for name, key in self._keys.items() if TOKEN_TABLE.fullmatch(name)]
        rows = self._arrays.shape(tables[0])[0] if tables else stored
        return max([rows, *(max(self._indices(module)) + 1 for module in self._rows)])

    def saved(self, name: str) -> Tensor | None:
        found = self.find(name)
        return tensor(self._arrays, self._keys[found]) if found else None

    def shared_table(self) -> Tensor | None:
        return tensor(self._arrays, self._shared[0]) if self._shared else None

    def on_tokens(self, module: str, base: Tensor, is_tied: bool) -> Tensor:
        own = self.find(module + ROWS)
        embeddings = [name for name in self._rows if is_tied and not name.endswith("lm_head")]
        trained = own.removesuffix(ROWS) if own else next(iter(embeddings), None)
        if trained is None:
            return base
        indices = self._indices(trained)
        table = torch.nn.functional.pad(base, (0, 0, 0, max(max(indices) + 1 - len(base), 0)))
        rows = tensor(self._arrays, self._keys[trained + ROWS])
        return table.index_copy(0, torch.tensor(indices), rows)

    def on_bias(self, module: str, base: Tensor) -> Tensor:
        change, a = self.saved(f"{module}.lora_B.bias"), self.find(f"{module}.lora_A.weight")
        if change is None or a is None:
            return base
        rank = self._arrays.shape(self._keys[a])[0]
        return base + change * self._scale(a.removesuffix(".lora_A.weight"), rank)

    def on_weight(self, module: str, base: Tensor, is_transposed: bool) -> Tensor:
        for pattern, transposes in (("lora_{}.weight", is_transposed), ("lora_embedding_{}", True)):
            a, b = (self.saved(f"{module}.{pattern.format(side)}") for side in "AB")
            if a is None or b is None:
                continue
            trained = str(self.find(f"{module}.{pattern.format('A')}")).rpartition(".lora_")[0]
            trained += ".weight" if self._is_parameter(f"{trained}.weight") else ""
            merged = b.double() @ a.double() * self._scale(trained, len(a))
            merged += base.T if transposes else base
            if (magnitudes := self.saved(f"{module}.lora_magnitude_vector")) is not None:
                merged *= (magnitudes / merged.norm(dim=1))[:, None]
            return (merged.T if transposes else merged).float().contiguous()
        return base

    def on_parameter(
        self, module: str, part: str, base: Tensor, shapes: dict[str, tuple[int, ...]]
    ) -> Tensor:
        """`shapes` has the module's parameters in order. PEFT wraps it once for each target."""
        targets = [name for name in shapes if self._is_parameter(f"{self._root}{module}.{name}")]
        wrappers = {n: module + ".base_layer" * depth for depth, n in enumerate(targets[::-1])}
        factors = {
            name: (a, b)
            for name, wrapper in wrappers.items()
            for a, b in [[self.saved(f"{wrapper}.lora_{side}.weight") for side in "AB"]]
            if a is not None and b is not None
        }
        if part not in factors:
            return base
        a, b = factors[part]
        count = len(base) if base.ndim == 3 else 1
        scale = self._scale(f"{self._root}{module}.{part}", len(a) // count)
        if base.ndim == 2:
            return (base + b.double() @ a.double() * scale).float()
        # Up to 0.19.0, A ran along the outputs of experts that are `[experts, out, in]`.
        oblong = [name for name in factors if len(set(shapes[name][1:])) == 2]
        is_old = self._config.get("peft_version") in ("0.18.0", "0.18.1", "0.19.0")
        if oblong:
            is_old = factors[oblong[0]][0].shape[1] == shapes[oblong[0]][1]
        for expert, rows in enumerate(a.chunk(count)):
            delta = b.unflatten(1, (-1, count))[..., expert].double() @ rows.double() * scale
            base[expert] += delta.T if is_old else delta
        return base

    def _is_parameter(self, name: str) -> bool:
        targets = self._config.get("target_parameters") or ()
        return any(f".{name}".endswith(f".{target}") for target in targets)

    def _indices(self, module: str) -> list[int]:
        indices = self._config.get("trainable_token_indices") or self._config["token_indices"]
        if isinstance(indices, dict):
            return next(v for key, v in indices.items() if f".{module}".endswith(f".{key}"))
        return indices

    def _scale(self, trained: str, rank: int) -> float:
        alphas = (self._config.get("alpha_pattern") or {}).items()
        matching = (alpha for key, alpha in alphas if re.fullmatch(rf"(.*\.)?({key})", trained))
        alpha = next(matching, self._config.get("lora_alpha", 8))
        return alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)
