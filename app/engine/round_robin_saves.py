"""Opens resume state of format 1 that several ranks wrote under `round_robin_gradients`.

Its slices are named as if the parameters lay in their plain order. Read by those names, on as many ranks and under
the same key, each returns to its place.
"""

from collections.abc import Iterator
from typing import Any

from zerotune import ranks
from zerotune.engine.fragments import Fragment, inner_optimizer, trained_parameters
from zerotune.engine.saves import RESUME, Save
from zerotune.errors import UserError
from zerotune.run_folder import DS_CONFIG_FILE, read_json


def is_misnamed(save: Save, ds_config: dict[str, Any]) -> bool:
    """Refuses a job that could not read the save. `ds_config` is this job's, and the run's folder has the last's."""
    writers = {path.name.split("-")[1] for path in (save.path / RESUME).glob("rank-*")}
    if save.state()["format"] != 1 or len(writers) < 2:
        return False
    was_used = _has_round_robin(read_json(save.path.with_name(DS_CONFIG_FILE)))
    if was_used != _has_round_robin(ds_config) or (was_used and len(writers) != ranks.count()):
        raise UserError(
            f"{save.path} is in an older format, and was written by {len(writers)} ranks "
            f"{'with' if was_used else 'without'} round_robin_gradients. Resume it that way. "
            "Both may change after its next save."
        )
    return was_used


def _has_round_robin(ds_config: dict[str, Any]) -> bool:
    zero = ds_config.get("zero_optimization", {})
    return bool(zero.get("round_robin_gradients")) and zero.get("stage") in (1, 2)


def misnamed_fragments(engine: Any) -> Iterator[Fragment]:
    for name, parameter in trained_parameters(engine).items():
        if mapping := parameter._hp_mapping:  # type: ignore[attr-defined]
            (holder,) = inner_optimizer(engine).param_groups[mapping.param_group_index]["params"]
            own, offset = mapping.lp_fragment_address, mapping.hp_fragment_address.start
            yield Fragment(name, parameter, own.start, own.numel, holder, offset)
