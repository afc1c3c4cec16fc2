"""The plain computation: one row at a time through the model's own forward. It uses nothing of zerotune."""

import json

import peft
import torch
from transformers import AutoModelForCausalLM

from support.launch import metrics, write_rows, zerotune

BATCH, RATE, EPSILON, DECAY = 6, 1e-2, 1e-3, 0.1
EXACT = {
    "global_batch_size": BATCH,
    "learning_rate": RATE,
    "adam_epsilon": EPSILON,
    "weight_decay": DECAY,
    "lr_scheduler_type": "linear",
    "warmup_steps": 0,
    "shuffle": False,
    "precision": "fp32",
}


def load(folder, auto=AutoModelForCausalLM):
    adapter = folder / "adapter_config.json"
    base = json.loads(adapter.read_text())["base_model_name_or_path"] if adapter.exists() else folder
    model = auto.from_pretrained(base, dtype=torch.float32, trust_remote_code=False)
    if not adapter.exists():
        return model
    config = peft.PeftConfig.from_pretrained(folder)
    config.inference_mode = False
    model = peft.get_peft_model(model, config)
    peft.set_peft_model_state_dict(model, peft.load_peft_weights(str(folder)))
    return model


def weights_of(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def token_mean(model, batch):
    counts = [sum(label != -100 for label in row["labels"][1:]) for row in batch]
    losses = (model(**{key: torch.tensor([row[key]]) for key in row}, use_cache=False).loss for row in batch)
    return sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)


def train_plainly(model, rows, is_trained=lambda name: True, rate_scale=lambda name: 1.0, clip=1.0, loss_of=token_mean):
    """Returns each step's loss and gradient norm."""
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad and is_trained(name)}
    groups = [
        {"params": [p], "lr": RATE * rate_scale(name), "weight_decay": DECAY * _decays(name, p)}
        for name, p in trained.items()
    ]
    optimizer = torch.optim.AdamW(groups, eps=EPSILON)
    batches = [rows[start : start + BATCH] for start in range(0, len(rows), BATCH)]
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda taken: 1 - taken / len(batches))
    history = []
    model.train()
    for batch in batches:
        loss = loss_of(model, batch)
        loss.backward()
        history.append((loss.item(), torch.nn.utils.clip_grad_norm_(trained.values(), clip or float("inf")).item()))
        optimizer.step()
        schedule.step()
        model.zero_grad()
    return history


def _decays(name, parameter):
    return parameter.ndim > 1 and "norm" not in name.lower() and not name.endswith("bias")


def update_error(start, expected, found):
    """How far two updates differ, as a share of the expected one's norm."""
    assert found.keys() == expected.keys()
    difference = torch.cat([(found[name] - expected[name]).flatten() for name in start]).norm()
    return (difference / torch.cat([(expected[name] - start[name]).flatten() for name in start]).norm()).item()


def assert_exact(tmp_path, folder, rows, tolerance=1e-4, plain=None, run=zerotune, **options):
    """Trains `folder` with zerotune and with the plain loop, and compares updates, losses and gradient norms."""
    data, output = write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "out"
    result = run("train", model_name_or_path=folder, train_path=data, output_dir=output, **EXACT | options).succeeded()
    assert_same_training(load(folder), rows, output, tolerance, **plain or {})
    return result


def assert_same_training(model, rows, output, tolerance=1e-4, auto=AutoModelForCausalLM, **plain):
    start = weights_of(model)
    history = train_plainly(model, rows, **plain)
    assert update_error(start, weights_of(model), weights_of(load(output / "final", auto))) < tolerance
    found = [(line["loss"], line["grad_norm"]) for line in metrics(output)]
    torch.testing.assert_close(found, history, rtol=10 * tolerance, atol=0)
