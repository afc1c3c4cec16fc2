"""Lets transformers' Glm code run on modules that are stored under the checkpoint's names."""

from typing import Any


class Alias(property):
    """A native attribute name for the sub-module at a dotted path."""

    def __init__(self, path: str) -> None:
        self.names = names = path.split(".")
        super().__init__(lambda module: _follow(module, names))  # torch.compile cannot trace operator.attrgetter.


class WithAliases:
    """Assigning to an alias replaces its target. A plain module would register a second child that is never used."""

    def __setattr__(self, name: str, value: Any) -> None:
        alias = getattr(type(self), name, None)
        if isinstance(alias, Alias):
            setattr(_follow(self, alias.names[:-1]), alias.names[-1], value)
        else:
            super().__setattr__(name, value)


def _follow(module: Any, names: list[str]) -> Any:
    for name in names:
        module = getattr(module, name)
    return module
