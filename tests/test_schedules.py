"""Learning rates against published values and against DeepSpeed's own schedulers."""

import json

import pytest
import torch
from deepspeed.runtime import lr_schedules

from zerotune.config import derived
from zerotune.config.ds_file import run_options
from zerotune.config.options import ScheduleOptions
from zerotune.errors import UserError
from zerotune.schedules import Schedule


# From the tests of MindFormers.
@pytest.mark.parametrize(
    ("kind", "settings", "taken", "expected"),
    [
        ("constant", {}, 19, 0.005),
        ("linear", {}, 19, 0.0005),
        ("cosine", {}, 19, 0.00012236),
        ("cosine_with_restarts", {}, 19, 0.00012236),
        ("cosine_with_restarts", {"num_cycles": 0.5}, 19, 0.00289109),
        ("polynomial", {}, 19, 0.00050009),
        ("warmup_decay", {"lr_end": 1e-7}, 10, 0.00250005),
        ("warmup_decay", {"lr_end": 1e-7}, 15, 0.001250075),
        ("warmup_decay", {"lr_end": 1e-7, "use_cosine": True}, 15, 0.0007323184),
    ],
)
def test_published_values(kind, settings, taken, expected):
    schedule = Schedule(ScheduleOptions(lr_scheduler_type=kind, **settings), 0.005, 10, 20)
    assert [schedule(1), schedule(taken)] == pytest.approx([0.0005, expected], abs=1e-8)
    assert schedule(20) == schedule(500) == (0.005 if kind == "constant" else schedule.end)


def test_an_end_above_the_peak_is_refused():
    with pytest.raises(UserError, match="--lr_end"):
        Schedule(ScheduleOptions(lr_scheduler_type="polynomial", lr_end=0.1), 0.005, 10, 20)


@pytest.mark.parametrize(("shape", "flag", "least"), [("linear", {}, 0), ("log", {"warmup_lr_init": 1e-4}, 1e-4)])
def test_a_ds_files_scheduler_gives_the_rates_of_deepspeeds(tmp_path, shape, flag, least):
    automatic = dict.fromkeys(["total_num_steps", "warmup_min_lr", "warmup_max_lr", "warmup_num_steps"], "auto")
    path = tmp_path / "ds.json"
    path.write_text(json.dumps({"scheduler": {"type": "WarmupDecayLR", "params": automatic | {"warmup_type": shape}}}))
    given = {"model_name_or_path": "any", "ds_file": str(path), "learning_rate": 1e-3, "warmup_ratio": 0.2}
    options, _ = run_options(given | flag, print)
    length = derived.run_length(options.batch, options.schedule, per_epoch=30)
    ours = Schedule(options.schedule, 1e-3, length.warmup_steps, length.decay_steps)
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    theirs = lr_schedules.WarmupDecayLR(optimizer, 30, least, 1e-3, 6, shape)
    for taken in range(30):
        theirs.step(taken)
        assert ours(taken) == pytest.approx(optimizer.param_groups[0]["lr"])
