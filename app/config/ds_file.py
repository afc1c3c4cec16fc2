"""A user's DeepSpeed file or a preset, and the options that it sets."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

from zerotune.config import ds_keys
from zerotune.config.contradictions import refuse_contradictions
from zerotune.config.options import DEFAULT_LEARNING_RATES, RunOptions, TuningOptions
from zerotune.config.values import Values, build, layer, options_of
from zerotune.errors import UserError, suggestion

AUTO = "auto"
COMMENT_MARKS = ("_", "#", "//", "comment")  # JSON has no comments, so people write them as keys.
SCHEDULERS = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
OPTION_AT = {
    "train_batch_size": "global_batch_size",
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "zero_optimization.stage": "zero_stage",
    "gradient_clipping": "max_grad_norm",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
    "scheduler.params.warmup_max_lr": "learning_rate",
    "scheduler.params.warmup_min_lr": "warmup_lr_init",
    "scheduler.params.warmup_num_steps": "warmup_steps",
    "scheduler.params.total_num_steps": "decay_steps",
}


def presets() -> dict[str, Any]:
    files = resources.files("zerotune.ds_configs").iterdir()
    return {file.name.removesuffix(".json"): file for file in sorted(files, key=str) if file.name.endswith(".json")}


@dataclass(frozen=True)
class DsFile:
    name: str | None
    settings: dict[str, Any]  # by dotted key, under one name each

    @classmethod
    def read(cls, name: str | None) -> "DsFile":
        if name is None:
            return cls(None, {})
        source = Path(name).expanduser().resolve()
        if source.is_file():
            name = str(source)
        elif name.removesuffix(".json") in presets():
            source = presets()[name.removesuffix(".json")]
        else:
            hint = suggestion(name, presets()) or f" The presets are {', '.join(presets())}."
            raise UserError(f"--ds_file {name} is neither a file nor a preset.{hint}")
        try:
            content = json.loads(source.read_bytes(), object_pairs_hook=_Section)
        except (OSError, ValueError, RecursionError) as error:
            raise UserError(f"--ds_file {name} cannot be read as JSON: {error}.") from None
        if not isinstance(content, _Section):
            raise UserError(f"--ds_file {name} must hold one JSON object.")
        settings: dict[str, Any] = {}
        for key, value in _dotted(content):
            if settings.setdefault(key, value) != value:
                raise UserError(f"--ds_file {name} sets {key} twice, perhaps under two names. Keep one.")
        file = cls(name, settings)
        file._refuse_unusable_keys()
        return file

    def _refuse_unusable_keys(self) -> None:
        for key in self.settings:
            if ds_keys.entry_for(key):
                continue
            if not ds_keys.is_section(key):
                hint = suggestion(key, ds_keys.KNOWN) or " Remove it."
                raise UserError(f"--ds_file {self.name}: {key} is not a setting that zerotune knows.{hint}")
            if self.get(key) not in (None, []):
                raise UserError(f"--ds_file {self.name}: {key} must be a JSON object.")
        if refused := self._under(ds_keys.REFUSED):
            causes = "; ".join(f"{entry}, since {rule.reason}" for entry, rule in refused.items())
            raise UserError(f"--ds_file {self.name} cannot be followed. Remove {causes}.")

    def _under(self, rules: dict[str, ds_keys.Rule]) -> dict[str, ds_keys.Rule]:
        """The rules that this file runs into."""
        entries = {key: ds_keys.entry_for(key) for key in self.settings if self.get(key) is not None}
        return {
            entry: rules[entry]
            for key, entry in entries.items()
            if entry in rules and (key != entry or self.get(key) not in rules[entry].allowed)
        }

    def overrides(self) -> list[str]:
        overridden = self._under(ds_keys.OVERRIDDEN)
        return [f"{entry} in {self.name} is not followed: {rule.reason}." for entry, rule in overridden.items()]

    def get(self, key: str) -> Any:
        """None where the key is missing or "auto"."""
        value = self.settings.get(key)
        return None if value == AUTO else value

    def has_section(self, name: str) -> bool:
        return any(key.startswith(f"{name}.") for key in self.settings)

    @property
    def passed(self) -> dict[str, Any]:
        """The settings that DeepSpeed is to get as they are."""
        return {key: self.get(key) for key in self.settings if key in ds_keys.PASSED and self.get(key) is not None}

    @property
    def offloads(self) -> bool | None:
        devices = [self.get(f"zero_optimization.offload_{what}.device") for what in ("optimizer", "param")]
        for device in devices:
            if device not in (None, "none", "cpu"):  # No save can be taken from NVMe.
                raise UserError(f"--ds_file {self.name} offloads to {device}. Use cpu or none.")
        return "cpu" in devices if any(devices) else None

    @property
    def precision(self) -> str | None:
        bf16, fp16 = self.get("bf16.enabled"), self.get("fp16.enabled")
        if not all(switch in (None, True, False) for switch in (bf16, fp16)):
            raise UserError(f'--ds_file {self.name}: bf16.enabled and fp16.enabled take true, false or "auto".')
        if bf16 and fp16:
            raise UserError(f"--ds_file {self.name} enables both bf16 and fp16. Keep one.")
        if bf16 or fp16:
            return "bf16" if bf16 else "fp16"
        return "fp32" if bf16 is False or (fp16 is False and not self.has_section("bf16")) else None

    def stated_options(self) -> Values:
        """The options to which the file gives a value of its own."""
        stated = {name: self.get(key) for key, name in OPTION_AT.items() if self.get(key) is not None}
        if "global_batch_size" in stated:  # Its factors then change only speed.
            stated |= {"per_device_train_batch_size": None, "gradient_accumulation_steps": None}
        stated |= {"precision": self.precision, "offload": self.offloads}
        if self.has_section("optimizer"):
            stated |= self._optimizer_options()
        if self.has_section("scheduler"):
            stated |= self._scheduler_options()
        return {name: self._checked(name, value) for name, value in stated.items() if value is not None}

    def _checked(self, option: str, value: Any) -> Any:
        return options_of(RunOptions)[option].read([str(value)], f"--ds_file {self.name}: its {option}")

    def _optimizer_options(self) -> Values:
        kind = str(self.get("optimizer.type"))
        if kind.lower() not in ("adamw", "adam"):
            raise UserError(f"--ds_file {self.name} asks for the optimizer {kind}. zerotune trains with AdamW only.")
        betas = self.get("optimizer.params.betas") or [None, None]
        if not isinstance(betas, list) or len(betas) != 2:
            raise UserError(f"--ds_file {self.name}: optimizer.params.betas must be two numbers.")
        return {"adam_beta1": betas[0], "adam_beta2": betas[1]}

    def _scheduler_options(self) -> Values:
        kind = str(self.get("scheduler.type"))
        if kind not in SCHEDULERS:
            raise UserError(
                f"--ds_file {self.name} asks for the scheduler {kind}. "
                f"Use one of {', '.join(SCHEDULERS)}, or remove the section and give --lr_scheduler_type."
            )
        # DeepSpeed takes every warm-up type but "linear" for "log".
        shape = "linear" if self.get("scheduler.params.warmup_type") == "linear" else "log"
        return {"lr_scheduler_type": SCHEDULERS[kind], "warmup_type": shape}

    def options_under(self, given: Values, for_chatglm: bool = False) -> RunOptions:
        """Layers the user's flags on the file, and that on our defaults."""
        values: Values = layer(self.stated_options(), given) | {"ds_file": self.name}
        if values.get("from_scratch"):
            values.setdefault("train_type", "all")
        values.setdefault("learning_rate", _default_learning_rate(values))
        if for_chatglm:  # "auto" means what it does to ChatGLM-Finetuning, which such files were written for.
            if self.settings.get("optimizer.params.betas") == AUTO:
                values.setdefault("adam_beta2", 0.95)
            if self.settings.get("scheduler.params.warmup_min_lr") == AUTO:
                values.setdefault("warmup_lr_init", values["learning_rate"] / 10)
        return build(RunOptions, self._schedule_ends(values) | values)

    def _schedule_ends(self, values: Values) -> Values:
        """The rates at which DeepSpeed's schedulers start and end."""
        if self.get("scheduler.type") == "WarmupCosineLR":
            start, end = self.get("scheduler.params.warmup_min_ratio"), self.get("scheduler.params.cos_min_ratio")
            ratios = {"warmup_lr_init": start or 0.0, "lr_end": 1e-4 if end is None else end}
            return {name: values["learning_rate"] * self._checked(name, ratio) for name, ratio in ratios.items()}
        if self.get("scheduler.type"):
            return {"lr_end": values.get("warmup_lr_init", 0.0)}
        return {}


def run_options(given: Values, say: Callable[[str], None]) -> tuple[RunOptions, DsFile]:
    file = DsFile.read(given.get("ds_file"))
    stated = file.stated_options()
    layered = layer(stated, given)
    for name in sorted(stated):
        if name not in layered:
            say(f"The flags beat the {name} of {stated[name]} in {file.name}.")
        elif layered[name] != stated[name]:
            say(f"--{name} {given[name]} beats the value {stated[name]} in {file.name}.")
    for line in file.overrides():
        say(line)
    options = file.options_under(given)
    refuse_contradictions(options)
    return options, file


def _default_learning_rate(values: Values) -> float:
    tuning = build(TuningOptions, values)
    if values.get("from_scratch"):
        return DEFAULT_LEARNING_RATES["from_scratch"]
    if tuning.train_type == "ptuning" and tuning.prefix_projection:
        return DEFAULT_LEARNING_RATES["prefix_projection"]
    return DEFAULT_LEARNING_RATES[tuning.train_type]


class _Section(list[tuple[str, Any]]):
    """A JSON object as its pairs, which keeps keys that occur twice."""


def _dotted(section: _Section, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in section:
        key = ds_keys.OTHER_SPELLINGS.get(prefix + name, prefix + name)
        if name.lower().startswith(COMMENT_MARKS):
            continue
        if key in ds_keys.OFFLOAD_SWITCHES:
            if value is True:
                yield ds_keys.OFFLOAD_SWITCHES[key], "cpu"
        elif isinstance(value, _Section) and value and key not in ds_keys.READ | ds_keys.PASSED:
            yield from _dotted(value, f"{key}.")
        else:
            yield key, value
