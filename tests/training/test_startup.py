"""A job starts with what the install holds."""

import subprocess
import sys

from support.jobs import TINY
from support.ranks import with_support

AUDITED_JOB = """
import sys

EVENTS = "subprocess.Popen os.system os.exec os.posix_spawn os.fork fcntl.flock fcntl.lockf".split()
sys.addaudithook(lambda event, arguments: event in EVENTS and print(event, arguments, file=sys.stderr))

from megac.cli import main

main(sys.argv[1:])
"""


def test_a_job_runs_no_program_and_takes_no_lock(tmp_path):
    """So it needs no compiler, and a job that was killed while it started cannot block the next one."""
    command = [sys.executable, "-c", AUDITED_JOB, "pretrain", "gpt", *TINY]
    ended = subprocess.run(command, cwd=tmp_path, env=with_support(), capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")
    assert "after training is done" in ended.stdout
