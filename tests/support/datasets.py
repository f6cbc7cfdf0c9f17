"""Making token files with the commands."""

from pathlib import Path

from megac.cli import main


def preprocess(*flags, prefix="out"):
    """The flags start with the input files. Returns the prefix for --data-path."""
    defaults = "--tokenizer-type", "ByteTokenizer", "--append-eod", "--workers", "1"
    main(["preprocess", *defaults, "--output-prefix", prefix, "--input", *map(str, flags)])
    return f"{prefix}_text_document"


def merge(folder, prefix, *flags):
    main(["merge", "--input", folder, "--output-prefix", prefix, *flags])
    return prefix


def pair(prefix):
    return Path(f"{prefix}.bin").read_bytes(), Path(f"{prefix}.idx").read_bytes()
