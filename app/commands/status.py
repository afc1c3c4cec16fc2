"""`zerotune status`: how a run ended. The batch script requeues itself on what this prints."""

from zerotune.config.options import OutputOptions
from zerotune.config.values import Values, build
from zerotune.engine.output_dir import STATUS_FILE, is_held, read_json
from zerotune.errors import UserError


def run(given: Values) -> None:
    if (folder := build(OutputOptions, given).output_dir) is None:
        raise UserError("--output_dir is required. Name the run's folder.")
    status = read_json(folder / STATUS_FILE)
    if is_held(folder):
        print("running")
    elif not status:
        raise UserError(f"--output_dir {folder} holds no {STATUS_FILE}, so no run has begun there.")
    elif status["state"] == "running":
        print("killed: The same command resumes from the last save.")
    else:
        print(f"{status['state']}{', wants more time' * status['requeue']}: {status['message']}")
