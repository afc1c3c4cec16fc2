"""`zerotune status`: how a run ended. The batch script requeues itself on what this prints."""

from zerotune.config.options import OutputOptions
from zerotune.config.values import Values, build
from zerotune.engine.output_dir import is_held
from zerotune.errors import UserError
from zerotune.run_folder import STATUS_FILE, read_json


def run(given: Values) -> None:
    if (folder := build(OutputOptions, given).output_dir) is None:
        raise UserError("--output_dir is required. Name the run's folder.")
    status = read_json(folder / STATUS_FILE)
    if is_held(folder):
        print("running")
    elif not status.keys() >= {"state", "message", "requeue"}:
        raise UserError(f"--output_dir {folder} holds no whole {STATUS_FILE}. Name the folder of a run.")
    elif status["state"] == "running":
        print(f"killed: The same command resumes from step {status.get('step', 0)}.")
    else:
        print(f"{status['state']}{', wants more time' * status['requeue']}: {status['message']}")
