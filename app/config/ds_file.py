"""A user's DeepSpeed file or a preset, and the options that it sets."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

from zerotune.config.contradictions import refuse_contradictions
from zerotune.config.options import DEFAULT_LEARNING_RATES, RunOptions, TuningOptions
from zerotune.config.values import Values, build, layer, options_of
from zerotune.errors import UserError, suggestion

AUTO = "auto"
SCHEDULERS = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
OPTION_AT = {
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
    content: dict[str, Any]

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
            content = json.loads(source.read_bytes())
        except (OSError, ValueError) as error:
            raise UserError(f"--ds_file {name} cannot be read as JSON: {error}.") from None
        if not isinstance(content, dict):
            raise UserError(f"--ds_file {name} must hold one JSON object.")
        if "bfloat16" in content:  # DeepSpeed's older name
            content["bf16"] = content.pop("bfloat16")
        return cls(name, content)

    def get(self, path: str) -> Any:
        """The value at a dotted path; None where it is missing or "auto"."""
        value: Any = self.content
        for key in path.split("."):
            if not isinstance(value, dict):
                raise UserError(f"--ds_file {self.name}: the section that holds {path} must be a JSON object.")
            if (value := value.get(key)) in (None, AUTO):
                return None
        return value

    @property
    def offloads(self) -> bool | None:
        devices = {self.get(f"zero_optimization.offload_{what}.device") for what in ("optimizer", "param")} - {None}
        if "nvme" in devices:
            raise UserError(f"--ds_file {self.name} offloads to nvme, from where no save can be taken. Use cpu.")
        return devices != {"none"} if devices else None

    @property
    def precision(self) -> str | None:
        bf16, fp16 = self.get("bf16.enabled"), self.get("fp16.enabled")
        if bf16 and fp16:
            raise UserError(f"--ds_file {self.name} enables both bf16 and fp16. Keep one.")
        if bf16 or fp16:
            return "bf16" if bf16 else "fp16"
        return "fp32" if bf16 is False or (fp16 is False and "bf16" not in self.content) else None

    def stated_options(self) -> Values:
        """The options to which the file gives a value of its own."""
        stated = {name: self.get(path) for path, name in OPTION_AT.items() if self.get(path) is not None}
        stated |= {"precision": self.precision, "offload": self.offloads}
        if self.get("optimizer"):
            stated |= self._optimizer_options()
        if self.get("scheduler"):
            stated |= self._scheduler_options()
        options = options_of(RunOptions)
        return {
            name: options[name].read([str(value)], f"--ds_file {self.name}: its {name}")
            for name, value in stated.items()
            if value is not None
        }

    def _optimizer_options(self) -> Values:
        kind = str(self.get("optimizer.type"))
        if kind.lower() not in ("adamw", "adam") or self.get("optimizer.params.adam_w_mode") is False:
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

    def implied_options(self, values: Values) -> Values:
        """What the file's "auto" values and ratios come to, where `values` leave them open."""
        implied: Values = {}
        learning_rate = values["learning_rate"]
        if self.get("optimizer.params") and self.content["optimizer"]["params"].get("betas") == AUTO:
            implied["adam_beta2"] = 0.95
        if self.get("scheduler.type") == "WarmupCosineLR":
            start, end = self.get("scheduler.params.warmup_min_ratio"), self.get("scheduler.params.cos_min_ratio")
            implied["warmup_lr_init"] = learning_rate * (start or 0.0)
            implied["lr_end"] = learning_rate * (1e-4 if end is None else end)
        elif self.get("scheduler.params"):
            is_auto = self.content["scheduler"]["params"].get("warmup_min_lr") == AUTO
            start = values.get("warmup_lr_init", learning_rate / 10 if is_auto else 0.0)
            implied |= {"warmup_lr_init": start, "lr_end": start}
        return implied


def run_options(given: Values, say: Callable[[str], None]) -> tuple[RunOptions, DsFile]:
    """Layers the user's flags on their DeepSpeed file, and that on our defaults."""
    file = DsFile.read(given.get("ds_file"))
    stated = file.stated_options()
    for name in sorted(stated.keys() & given.keys()):
        if stated[name] != given[name]:
            say(f"--{name} {given[name]} beats the value {stated[name]} in {file.name}.")
    values = layer(stated, given) | {"ds_file": file.name}
    if values.get("from_scratch"):
        values.setdefault("train_type", "all")
    tuning = build(TuningOptions, values)
    method = "prefix_projection" if tuning.train_type == "ptuning" and tuning.prefix_projection else tuning.train_type
    values.setdefault("learning_rate", DEFAULT_LEARNING_RATES["from_scratch" if values.get("from_scratch") else method])
    options = build(RunOptions, file.implied_options(values) | values)
    refuse_contradictions(options)
    return options, file
