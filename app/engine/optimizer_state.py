"""The optimizer's state on disk: per parameter and flat, so that it loads on any ranks, at any stage.

The files are a distributed checkpoint of torch's in its safetensors form, which holds no pickles.
"""

import itertools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from zerotune import checksums, durable, ranks
from zerotune.engine.fragments import Fragment, inner_optimizer, spread_masters
from zerotune.errors import ReportedError

FILE_BYTES = 1 << 30  # From a GPU, one file's worth is in host memory at a time.
MOMENTS = ("exp_avg", "exp_avg_sq")
SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
# By name: where the piece starts in its flattened parameter, and its values.
Pieces = dict[str, tuple[int, Tensor]]


def own_pieces(engine: Any, own: Iterable[Fragment]) -> Pieces:
    """Views of the live state."""
    state, pieces = inner_optimizer(engine).state, {}
    for fragment in own:
        holder = fragment.holder
        if not state[holder]:  # AdamW makes these at its first step.
            state[holder] = {"step": holder.new_zeros(()), **{name: torch.zeros_like(holder) for name in MOMENTS}}
        for kind, tensor in (("weight", holder), *((name, state[holder][name]) for name in MOMENTS)):
            pieces[f"{fragment.name}/{kind}"] = (fragment.start, fragment.within(tensor))
    return pieces


def counters(engine: Any) -> dict[str, Any]:
    """All ranks call this."""
    steps = [int(state["step"]) for state in inner_optimizer(engine).state.values() if state]
    scaler = engine.optimizer.loss_scaler if engine.fp16_enabled() and engine.dynamic_loss_scale() else None
    return {
        "adam_steps": max(ranks.gather(max(steps, default=0))),
        "loss_scaler": {name: getattr(scaler, name) for name in SCALER_FIELDS} if scaler else {},
    }


def write_pieces(pieces: Pieces, folder: Path) -> dict[str, str]:
    """Returns each file's checksum. torch's own writer would hold a rank's whole state in memory twice more."""
    written = {}
    sizes = itertools.accumulate(tensor.nbytes for _, tensor in pieces.values())
    for number, part in itertools.groupby(zip(sizes, pieces, strict=True), lambda pair: pair[0] // FILE_BYTES):
        names = [name for _, name in part]
        offsets = {name: {"saved_offsets": [pieces[name][0]]} for name in names}
        path = folder / f"rank-{ranks.rank():05}-{number}.safetensors"
        save_file(
            {name: pieces[name][1] for name in names}, path, {"DCP_SHARDING_INFO": json.dumps(offsets), "format": "pt"}
        )
        written[path.name] = checksums.of_file(path)  # It is still in memory.
        durable.flush(path)
    return written


def restore(engine: Any, own: Iterable[Fragment], folder: Path, step: int, saved_counters: dict[str, Any]) -> None:
    """Each rank reads only its own share."""
    planner, reader = _PiecePlanner(own_pieces(engine, own)), dcp.HuggingFaceStorageReader(str(folder))
    try:
        planner.metadata = reader.read_metadata()
        reader.set_up_storage_reader(planner.metadata, is_coordinator=False)
        reader.read_data(planner.create_local_plan(), planner).wait()
    except (SafetensorError, ValueError) as error:  # Only in format 1, which has no checksums.
        raise ReportedError(f"{folder} is damaged ({error}). Remove it, to go on from the save before.") from None
    optimizer = inner_optimizer(engine)
    for state in filter(None, optimizer.state.values()):
        state["step"].fill_(saved_counters["adam_steps"])
    if engine.fp16_enabled() and engine.dynamic_loss_scale():
        vars(engine.optimizer.loss_scaler).update(saved_counters["loss_scaler"])
    engine.lr_scheduler.load_state_dict({"taken": step})
    ranks.check_in()
    spread_masters(engine)


class _PiecePlanner(dcp.DefaultLoadPlanner):
    metadata: dcp.Metadata

    def __init__(self, pieces: Pieces) -> None:
        super().__init__()
        self.pieces = pieces

    def create_local_plan(self) -> dcp.LoadPlan:
        items = []
        for name, (start, tensor) in self.pieces.items():
            chunk = dcp.ChunkStorageMetadata(torch.Size([start]), tensor.shape)
            stored = self.metadata.state_dict_metadata.get(name)
            reads = (
                create_read_items_for_chunk_list(name, stored, [chunk])
                if isinstance(stored, dcp.TensorStorageMetadata)
                else []
            )
            if sum(read.lengths[0] for read in reads) != len(tensor):
                raise ReportedError(f"The save's resume state lacks {name}, so it belongs to another model.")
            items += reads
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: Any) -> Tensor:
        return self.pieces[index.fqn][1]
