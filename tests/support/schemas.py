"""Twenty varied JSON schemas, by what each describes, and a judge that we did not write."""

import json
from pathlib import Path

from jsonschema import Draft202012Validator

SCHEMAS = json.loads((Path(__file__).with_suffix(".json")).read_text("utf-8"))


def validate(text, schema):
    Draft202012Validator(schema).validate(json.loads(text))
