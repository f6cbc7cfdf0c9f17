"""The GPT example, with one fault on one rank: before it connects to the others, in step 4, or in the save after it."""

import json
import os
import signal
import sys
import time
from pathlib import Path
from runpy import run_path

from megac import _C, get_args, launch_env
from megac.commands.pretrain import script_of
from megac.nn import Parameter
from megac.training import pretrain

PLAN = json.loads(os.environ["FAULT"])
FOLDER = Path(PLAN["folder"])


def await_sigterm():
    handler, received = signal.getsignal(signal.SIGTERM), []
    signal.signal(signal.SIGTERM, lambda *args: received.append(handler(*args)))
    (FOLDER / "waiting").touch()
    while not received:
        time.sleep(0.01)


def reach(moment):
    if PLAN.get("rank") != launch_env.rank() or PLAN["moment"] != moment:
        return
    if moment != "start" and get_args().curr_iteration != 3:
        return
    match PLAN.pop("fault", None):
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "stop":
            os.kill(os.getpid(), signal.SIGSTOP)
        case "sleep":
            time.sleep(1000)
        case "raise":
            raise ZeroDivisionError("the script's own bug")
        case "exit":
            sys.exit(3)
        case "out of memory":
            _C.set_memory_limit(1)
            _C.full((1 << 24,), 0, None, None)
        case "await SIGTERM":
            await_sigterm()


def before(function, moment):
    return lambda *args: reach(moment) or function(*args)


if __name__ == "__main__":
    (FOLDER / f"{launch_env.rank()}.new").write_text(str(os.getpid()))
    (FOLDER / f"{launch_env.rank()}.new").rename(FOLDER / f"{launch_env.rank()}.pid")
    reach("start")
    Parameter._unsplit = before(Parameter._unsplit, "save")
    gpt = run_path(str(script_of("gpt")))
    pretrain(gpt["train_valid_test_datasets_provider"], gpt["model_provider"], before(gpt["forward_step"], "step"))
