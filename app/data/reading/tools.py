"""Tools and tool calls, in the form that chat templates take."""

from typing import Any

from zerotune.data.reading.cells import text_of
from zerotune.data.reading.json_text import as_json, structure, with_numbers
from zerotune.data.rows import Message
from zerotune.errors import UserError

# Anywhere else in a schema, a null was put there by a table that gives all rows the same keys.
MAY_BE_NULL = ("default", "const")


def read_tools(value: Any) -> list[dict[str, Any]]:
    if not value:
        return []
    tools = [
        {"type": "function", "function": tool} if entry is tool else entry for entry, tool in _objects(value, "tools")
    ]
    return _without_nulls(tools)


def read_calls(value: Any, key: str) -> list[dict[str, Any]]:
    calls = []
    for entry, function in _objects(value, key):
        arguments = with_numbers(structure(function.get("arguments", function.get("parameters")), "arguments")) or {}
        if not isinstance(arguments, dict):
            raise UserError(f"the arguments of {function['name']!r} must be an object. Name each of them.")
        call = {"name": function["name"], "arguments": arguments}
        calls.append({"id": entry.get("id"), "type": "function", "function": call})
    if not calls:
        raise UserError(f"{key!r} holds no call. Add one, or remove the message.")
    return calls


def _objects(value: Any, key: str) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """Each tool or call in `value`, with its function: bare, or wrapped as OpenAI does."""
    value = with_numbers(structure(value, key)) or []
    text_of(as_json(value), key)
    found = []
    for entry in value if isinstance(value, list) else [value]:
        entry = with_numbers(structure(entry, key))
        function = (entry.get("function") or entry) if isinstance(entry, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise UserError(f"each entry of {key!r} must be an object with the function's name. Mend it.")
        found.append((entry, function))
    return found


def _without_nulls(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(_without_nulls, schema))
    if not isinstance(schema, dict):
        return schema
    return {key: _without_nulls(value) for key, value in schema.items() if value is not None or key in MAY_BE_NULL}


def drop_foreign_arguments(messages: list[Message], tools: list[dict[str, Any]]) -> None:
    """A file that was once a table gives each call the other tools' arguments, as nulls."""
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
    for call in (call["function"] for turn in messages for call in turn.get("tool_calls", ())):
        schema = schemas.get(call["name"])
        if isinstance(schema, dict) and isinstance(own := schema.get("properties", schema), dict):
            arguments = call["arguments"].items()
            call["arguments"] = {name: value for name, value in arguments if value is not None or name in own}


def link_results_to_calls(messages: list[Message]) -> None:
    """Some templates need the ids and names that ShareGPT leaves out."""
    count, unanswered = 0, iter(())
    for found in messages:
        if calls := found.get("tool_calls"):
            for count, call in enumerate(calls, count + 1):  # noqa: B020
                call["id"] = call["id"] or call_id(count)
            unanswered = iter(calls)
        elif found["role"] == "tool" and "tool_call_id" not in found and (call := next(unanswered, None)):
            found["tool_call_id"] = call["id"]
            found.setdefault("name", call["function"]["name"])


def call_id(number: int) -> str:
    """Nine letters and digits, as Mistral's templates demand."""
    return f"call{number:05}"
