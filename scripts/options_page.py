"""Prints docs/options.md from the options' declarations."""

from dataclasses import fields

from zerotune.cli import COMMANDS
from zerotune.config.parsing import help_line
from zerotune.config.values import Option, sections_of

INTRODUCTION = """# Options
<!-- python scripts/options_page.py > docs/options.md -->

`--config run.yaml` takes the same names as keys, and a flag beats the file. A boolean works bare (`--is_skip`) or with
a value (`--shuffle false`). A list takes several values. `plan`, `inspect`, `eval`, `shard` and `status` accept a
training command's arguments unchanged.

The exit status is 0 for a finished or a stopped run, 2 for a mistake in options or files, and 1 for any other failure.
`ZEROTUNE_VERBOSE=1` lets the libraries' own logs through."""


def page() -> str:
    lines = [INTRODUCTION]
    for section in dict.fromkeys(sections_of(*(holder for _, holders in COMMANDS.values() for holder in holders))):
        users = [f"`{name}`" for name, (_, holders) in COMMANDS.items() if section in sections_of(*holders)]
        lines += ["", f"## {section.__doc__}"] + [f"For {', '.join(users)}.", ""] * ("`train`" not in users)
        lines += ["| Option | Value | Meaning |", "| --- | --- | --- |"]
        for option in map(Option.of, fields(section)):
            value = (", ".join(option.choices) or option.kind.__name__.lower()) + " (list)" * option.takes_several
            meaning = help_line(option).replace("<", "&lt;")
            lines.append(f"| `--{option.declaration.name}` | {value} | {meaning} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(page())
