"""The manifest's `blocks`: its published schema, the reader of format 1, and damaged ones."""

import json
import tarfile
from contextlib import suppress
from copy import deepcopy
from functools import reduce
from operator import getitem
from pathlib import Path

import jsonschema
import pytest

from shardwright import InputError
from shardwright.artifact import Manifest, open_artifact
from shardwright.blocks import parameters

with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as _archive:
    STORED = {
        Path(name).parent.name: json.load(_archive.extractfile(name))
        for name in _archive.getnames()
        if name.endswith("/manifest.json")
    }
UNREAD = ("path", "axis", "role", "kind", "cross_attention_norm")
"""Keys of format 1 that follow from others, or that this model has no use for."""


def opened(document, folder):
    (folder / "manifest.json").write_text(json.dumps(document))
    return open_artifact(folder).manifest


def places(value, above=()):
    """The keys that lead to each value, through only the first item of a list."""
    yield above
    if isinstance(value, dict):
        for key, item in value.items():
            yield from places(item, (*above, key))
    elif isinstance(value, list) and value:
        yield from places(value[0], (*above, 0))


def stored_parameters(value):
    if isinstance(value, dict) and "path" in value:
        yield value["path"], value["weight"], value.get("bias"), value.get("role")
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from stored_parameters(item)


@pytest.mark.parametrize("name", STORED)
def test_format_1_keeps_its_parameters_and_is_written_by_the_schema(name, tmp_path):
    manifest = opened(STORED[name], tmp_path)
    found = []
    for parameter in parameters(manifest.blocks):
        bias, role = (getattr(parameter, field, None) for field in ("bias", "role"))
        found.append(
            (parameter.path, list(parameter.weight.shape), bias and list(bias.shape), role)
        )
    assert found == list(stored_parameters(STORED[name]["model"]))
    assert manifest.model == manifest.blocks.outline
    written = json.loads(manifest.model_dump_json())
    assert opened(written, tmp_path) == manifest
    schema = Manifest.model_json_schema(mode="serialization")
    jsonschema.Draft202012Validator(schema).validate(written)
    del written["blocks"]["decoder"]["layers"][0]["branches"][0]["block"]["heads"]
    assert not jsonschema.Draft202012Validator(schema).is_valid(written)


@pytest.mark.parametrize("key", ["model", "blocks"], ids=["format 1", "format 2"])
def test_damage_anywhere_is_refused_or_harmless(key, tmp_path):
    whole = STORED["mixtral-experts"]
    if key == "blocks":
        whole = json.loads(opened(whole, tmp_path).model_dump_json())
    for *above, last in places(whole[key], (key,)):
        document = deepcopy(whole)
        reduce(getitem, above, document)[last] = [[]]
        if last not in UNREAD and not str(last).startswith("first_"):
            with pytest.raises(InputError, match="no Shardwright manifest"):
                opened(document, tmp_path)
        del reduce(getitem, above, document)[last]
        with suppress(InputError):
            opened(document, tmp_path)


@pytest.mark.parametrize(
    ("change", "named"), [({"sinks": [8]}, "sinks"), ({"type": "mamba"}, "type is one of")]
)
def test_arithmetic_that_this_version_lacks_is_refused(change, named, tmp_path):
    document = json.loads(opened(STORED["llama-engines"], tmp_path).model_dump_json())
    document["blocks"]["decoder"]["layers"][0]["branches"][0]["block"] |= change
    with pytest.raises(InputError, match=named):
        opened(document, tmp_path)
