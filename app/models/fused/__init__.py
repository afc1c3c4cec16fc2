"""Stand-ins for common modules that make fewer passes over memory. They use the modules' own parameters."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers.activations import NewGELUActivation

from zerotune.models.fused import rotary
from zerotune.models.fused.dropout import dropout_forward
from zerotune.models.fused.lora import is_plain_lora, lora_forward
from zerotune.models.fused.norm import rms_norm_forward, weight_offset


class StandIns:
    def __init__(self, model: nn.Module) -> None:
        forwards = {module: _forward_for(module) for module in model.modules()}
        self.forwards = {module: forward for module, forward in forwards.items() if forward}
        # transformers' attention modules call a function of their own file to rotate queries and keys.
        files = {sys.modules[type(module).__module__] for module in model.modules()}
        self.rotations = {file: getattr(file, rotary.NAME) for file in files if rotary.is_usual(file)}

    def use(self, wanted: bool) -> None:
        for module, forward in self.forwards.items():
            vars(module).pop("forward", None)
            if wanted:
                module.forward = forward
        for file, own in self.rotations.items():
            setattr(file, rotary.NAME, rotary.rotate if wanted else own)


def _forward_for(module: Any) -> Callable[..., Tensor] | None:
    if is_plain_lora(module):
        return functools.partial(lora_forward, module)
    if (offset := weight_offset(module)) is not None:
        return functools.partial(rms_norm_forward, module, offset)
    if type(module) is NewGELUActivation:
        return functools.partial(nn.functional.gelu, approximate="tanh")
    if type(module) is nn.Dropout and 0 < module.p < 1:
        return functools.partial(dropout_forward, module)
    return None
