"""An error that one rank did not expect. The others may be inside a collective, so this rank cannot wait for them."""

import os
import re
import socket
import sys
import traceback
from pathlib import Path
from typing import NoReturn

from zerotune import ranks
from zerotune.errors import EXHAUSTED, cause_and_remedy

OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|Cannot allocate memory|bad_alloc", re.IGNORECASE)
PEER_LOST = re.compile(r"Connection (closed|reset) by peer|Broken pipe|remote process exited")
MEMORY_REMEDIES = (
    "These help: a lower --pack_tokens or --max_len, --gradient_checkpointing, a higher --zero_stage, --offload, "
    "--load_in_4bit. `zerotune plan` shows what fits."
)


def has_lost_peer(error: BaseException) -> bool:
    return ranks.count() > 1 and isinstance(error, RuntimeError) and bool(PEER_LOST.search(str(error)))


def _is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(OUT_OF_MEMORY.search(str(error)))


def describe(error: BaseException) -> str:
    who = f"Rank {ranks.rank()} on {socket.gethostname()}"
    if has_lost_peer(error):
        return f"{who} {ranks.LOST_PEER}"
    if _is_out_of_memory(error):
        return f"{who} ran out of memory. {MEMORY_REMEDIES}"
    if isinstance(error, OSError) and error.errno in EXHAUSTED:
        place = f" at {error.filename}" if error.filename else ""
        return f"{who} failed{place}: {cause_and_remedy(error, Path(str(error.filename or '')))}, and start again."
    return f"{who} failed: {type(error).__name__}: {error}"


def crash(error: BaseException) -> NoReturn:
    """Exits at once, which closes this rank's sockets and so ends the others."""
    try:
        if not (has_lost_peer(error) or _is_out_of_memory(error) or getattr(error, "errno", None) in EXHAUSTED):
            traceback.print_exception(error)
        print(f"zerotune: {'' if has_lost_peer(error) else 'error: '}{describe(error)}", file=sys.stderr, flush=True)
        sys.stdout.flush()
    finally:
        os._exit(1)
