"""The `schema` command. Its docstring is its help."""

import json
from typing import Literal

from shardwright.artifact import Manifest
from shardwright.jobs.fleet.spec import spec_schema


def schema(of: Literal["manifest", "spec"], /) -> None:
    """Print the JSON Schema of manifest.json, or of a job spec.

    Parameters
    ----------
    of
        Which schema.
    """
    found = spec_schema() if of == "spec" else Manifest.model_json_schema(mode="serialization")
    print(json.dumps({"$schema": "https://json-schema.org/draft/2020-12/schema"} | found, indent=1))
