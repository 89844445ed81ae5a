"""The JSON Schema of deploy.yaml, for editors."""

from typing import Any

from .sections import File

_TYPED = ("integer", "number", "boolean")

# Editors read `1e-3` as text, and cannot expand variables.
_NUMBER_AS_TEXT = {"type": "string", "pattern": r"\$\{|^[-+]?[0-9.]+[eE][-+]?[0-9]+$"}


def json_schema() -> dict[str, Any]:
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **_allow_text(File.model_json_schema()),
        "title": "deploy.yaml",
        "required": ["models"],
        "patternProperties": {"^x-": {}},
    }


def _allow_text(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_allow_text(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if schema.get("type") in _TYPED:
        notes = {key: schema[key] for key in ("description", "default") if key in schema}
        return {"anyOf": [schema, _NUMBER_AS_TEXT], **notes}
    return {key: _allow_text(value) for key, value in schema.items()}
