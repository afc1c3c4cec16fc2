"""Training on a CUDA device. `scripts/test -m gpu` runs these."""

import pytest
import torch
from support import tiny
from support.launch import metrics, zerotune
from support.reference import assert_exact

pytestmark = pytest.mark.gpu
ON_GPU = {"environment": {"DS_ACCELERATOR": "cuda"}}
ROWS = tiny.awkward_rows(longest=300)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """FlexAttention needs at least 16 channels a head."""
    sizes = {"hidden_size": 128, "head_dim": 32, "intermediate_size": 256, "initializer_range": 0.05}
    return tiny.write_model(tmp_path_factory.mktemp("wide"), tokenizer=tiny.make_tokenizer(), **sizes)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.15), ("fp16", 0.03)])
@pytest.mark.parametrize(("method", "stage"), [("lora", 1), ("all", 2), ("all", 3)])
def test_the_update_is_the_plain_one_with_one_kernel_per_pack(tmp_path, model, method, stage, precision, tolerance):
    folder = tiny.write_adapter(tmp_path / "adapter", model) if method == "lora" else model
    options = {"train_type": method, "zero_stage": stage, "precision": precision, "save_dtype": "fp32"}
    result = assert_exact(
        tmp_path, folder, ROWS, tolerance, ranks=min(2, torch.cuda.device_count()), **options | ON_GPU
    )
    assert "FlexAttention" in result.err and "fallback" not in result.err


@pytest.mark.parametrize(
    "options",
    [{"ds_file": "zero2_offload"}, {"ds_file": "zero3_offload"}, {"load_in_4bit": True}, {"train_type": "ptuning"}],
)
def test_a_run_evaluates_saves_and_resumes(job, model, options):
    job |= options | ON_GPU | {"model_name_or_path": model, "precision": "auto", "gradient_checkpointing": True}
    job |= {"eval_path": job["train_path"], "eval_metrics": "chrf", "max_new_tokens": 4, "learning_rate": 5e-3}
    for epochs in (1, 4):
        zerotune("train", **job, num_train_epochs=epochs).succeeded()
    losses = [line["loss"] for line in metrics(job["output_dir"])]
    assert len(losses) == 12 and sum(losses[-3:]) < sum(losses[:3])
