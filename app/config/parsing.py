"""Reads the options that the user gave, from flags and from a YAML file."""

import argparse
from dataclasses import fields
from pathlib import Path

import yaml
from jsonargparse import ArgumentParser

from zerotune.config.values import Option, Values, layer, options_of, sections_of
from zerotune.errors import UserError, suggestion

# A run's config.yaml records under this key what followed from its options.
DERIVED_KEY = "derived"
# What people try first, where no spelling leads to the option.
OTHER_NAMES = {"lr": "learning_rate", "epochs": "num_train_epochs", "model": "model_name_or_path"}


def parse(argv: list[str], command: str, description: str, *holders: type) -> Values:
    options = options_of(*holders)
    flags = {word.partition("=")[0][2:] for word in argv if word.startswith("--") and " " not in word}
    for flag in sorted(flags - {*options, "config", "help", "local_rank"}):
        hint = suggestion(OTHER_NAMES.get(flag, flag.lower().replace("-", "_")), options, "--")
        raise UserError(f"There is no option --{flag}.{hint or f' See zerotune {command} --help.'}")
    try:
        typed = _parser(command, description, holders).parse_args(argv, defaults=False).as_dict()
    except argparse.ArgumentError as error:
        raise UserError(f"{error}. See zerotune {command} --help.") from None

    given = {
        name: options[name].read(words if isinstance(words, list) else [words], f"--{name}")
        for name, words in typed.items()
        if name in options
    }
    return layer(_read_yaml(Path(typed["config"]).expanduser(), options), given) if "config" in typed else given


def _parser(command: str, description: str, holders: tuple[type, ...]) -> ArgumentParser:
    parser = ArgumentParser(
        prog=f"zerotune {command}",
        description=description,
        usage="%(prog)s [options]",
        exit_on_error=False,
        formatter_class=argparse.HelpFormatter,
    )
    parser.add_argument("--config", metavar="YAML", help="A file with options as keys. Flags beat it.")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # The launcher sets LOCAL_RANK too.
    for section in sections_of(*holders):
        group = parser.add_argument_group(section.__doc__)
        for declaration in fields(section):
            option = Option.of(declaration)
            group.add_argument(
                f"--{declaration.name}",
                nargs="+" if option.takes_several else "?" if option.kind is bool else None,
                const="true" if option.kind is bool else None,
                metavar="|".join(option.choices) or option.kind.__name__.upper(),
                help=help_line(option),
            )
    return parser


def help_line(option: Option) -> str:
    text, default = option.declaration.metadata["help"], option.declaration.default
    if "required" in option.declaration.metadata:
        return f"{text} Required."
    return text if default in (None, ()) else f"{text} Default: {str(default).lower().removesuffix('.0')}."


def _read_yaml(path: Path, options: dict[str, Option]) -> Values:
    # Nodes keep each value as it was typed, its line, and keys that occur twice.
    try:
        root = yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except OSError as error:
        raise UserError(f"--config {path}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise UserError(f"--config {path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"--config {path} must hold lines of the form `option: value`.")

    values: Values = {}
    seen = set()
    for key, node in root.value:
        name, place = str(key.value).strip().lower(), f"{path}, line {key.start_mark.line + 1}:"
        if name == DERIVED_KEY:
            continue
        if name not in options:
            raise UserError(f"{place} there is no option {key.value}.{suggestion(name, options)}")
        if name in seen:
            raise UserError(f"{place} {name} is set twice. Keep one.")
        seen.add(name)
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        if not all(isinstance(item, yaml.ScalarNode) for item in items):
            raise UserError(f"{place} {name} takes a plain value. Put quotes around text with a colon or braces.")
        if items and not node.tag.endswith(":null"):
            values[name] = options[name].read([item.value for item in items], f"{place} {name}")
    return values
