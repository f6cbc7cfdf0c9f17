"""Time and peak memory of `megac preprocess` on a corpus and on ten times that corpus.

The peer is the shortest script that writes the same tokens: it holds them all, and runs in one process.
"""

import argparse
import filecmp
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import report

PEER = """
import json, sys, numpy
documents = [[*json.loads(line)["text"].encode(), 256] for line in open(sys.argv[1])]
numpy.concatenate([numpy.array(ids, "u2") for ids in documents]).tofile(sys.argv[2])
"""


def write_corpus(path: Path, size: int) -> None:
    """Paragraphs of the standard library's source, repeated up to that many bytes."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    with path.open("w") as file:
        while True:
            for source in sources:
                for text in filter(None, source.read_text(errors="replace").split("\n\n")):
                    size -= file.write(json.dumps({"text": text}) + "\n")
                    if size <= 0:
                        return


def measure(command: list[str]) -> list[str]:
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    wall, cpu = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    return [f"{wall:.2f}", f"{cpu:.2f}", f"{usage.ru_maxrss / 1024:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=10, help="the smaller corpus")
    parser.add_argument("--workers", default="2")
    args, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        corpus = Path(folder, "corpus.jsonl")
        ours = [sys.executable, "-m", "megac", "preprocess", "--input", str(corpus), "--workers", args.workers]
        ours += [
            "--output-prefix",
            f"{folder}/ours",
            "--tokenizer-type",
            "ByteTokenizer",
            "--append-eod",
            "--overwrite",
        ]
        peer = [sys.executable, "-c", PEER, str(corpus), f"{folder}/peer.bin"]
        for megabytes in (args.megabytes, 10 * args.megabytes):
            write_corpus(corpus, megabytes * 10**6)
            rows += [[megabytes, "megac", *measure(ours)], [megabytes, "peer", *measure(peer)]]
            if not filecmp.cmp(f"{folder}/ours_text_document.bin", f"{folder}/peer.bin", shallow=False):
                sys.exit("the two wrote different tokens")
    print(report.table(["Corpus MB", "Side", "Seconds", "CPU seconds", "Peak MiB of a process"], rows))


if __name__ == "__main__":
    main()
