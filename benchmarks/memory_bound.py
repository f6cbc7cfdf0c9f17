"""Builds memory_bound.cu, and runs it."""

import subprocess

import programs
import report
from workload import REHEARSAL

if __name__ == "__main__":
    report.need_gpu()
    subprocess.run([programs.build("memory_bound"), *["8"] * REHEARSAL], env=programs.ENVIRONMENT, check=True)
