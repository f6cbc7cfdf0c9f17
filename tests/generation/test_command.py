"""megac generate."""

import io
import subprocess
import sys

import pytest
from support.checkpoints import run
from support.decoding import small_model
from support.ranks import launch_command, needs_mpi

import megac
from megac.generation import generate
from megac.glm import GLMTokenizer
from megac.tokenizer import ByteTokenizer

BYTES = ByteTokenizer()


def saved(folder, family="hybrid", tokenizer=BYTES):
    model = small_model(family, vocab_size=tokenizer.vocab_size if tokenizer else 50)
    megac.checkpoint.save(folder, 1, model, tokenizer=tokenizer)
    return megac.load(folder)


@pytest.fixture
def printed(tmp_path, capsys):
    def command(*flags):
        capsys.readouterr()
        run("generate", "--load", tmp_path, "--device", "cpu", *flags)
        return capsys.readouterr().out

    return command


@pytest.mark.parametrize("settings", [{}, {"top_p": 0.9, "seed": 3}, {"beam_width": 2}], ids=str)
def test_it_prints_what_generate_returns(tmp_path, printed, settings):
    model, flags = saved(tmp_path), [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    (ids,) = generate(model, [BYTES.tokenize("café")], 20, **settings)
    assert (
        printed("--prompt", "café", "--tokens-to-generate=20", "--ignore-eod", *flags) == BYTES.detokenize(ids) + "\n"
    )


def test_without_a_prompt_it_writes_a_document_and_prints_neither_eod(tmp_path, printed):
    model = saved(tmp_path)
    samples = [generate(model, [[BYTES.eod]], 250, temperature=9, seed=n, stop_tokens=[256])[0] for n in range(4)]
    seed = next(n for n, ids in enumerate(samples) if ids[-1] == BYTES.eod)
    text = printed("--temperature=9", "--seed", seed, "--tokens-to-generate=250")
    assert text == BYTES.detokenize(samples[seed][1:-1]) + "\n"
    assert printed("--temperature=1") != printed("--temperature=1")


def test_each_token_is_flushed_before_the_next_is_computed(tmp_path, monkeypatch):
    class Screen(io.StringIO):
        def flush(self):
            shown.append((len(passes), len(self.getvalue().split())))

    saved(tmp_path, tokenizer=None)
    shown, passes, sample = [], [], megac._C.sample
    monkeypatch.setattr(megac._C, "sample", lambda *args: passes.append(1) or sample(*args))
    monkeypatch.setattr(sys, "stdout", Screen())
    run("generate", "--load", tmp_path, "--device=cpu", "--prompt", "1 2", "--tokens-to-generate=3")
    assert shown[1:4] == [(1, 3), (2, 4), (3, 5)]


def test_a_glm_checkpoint_fills_the_blanks_of_a_file(tmp_path, printed):
    tokenizer = GLMTokenizer(BYTES)
    model = saved(tmp_path, "glm", tokenizer)
    (tmp_path / "prompt.txt").write_bytes(b"\xef\xbb\xbfone\r\n[MASK] three\r\n")
    expected = tokenizer.detokenize(generate(model, [tokenizer.tokenize("one\n[MASK] three")], 5)[0])
    assert printed("--prompt-file", tmp_path / "prompt.txt", "--tokens-to-generate=5") == expected + "\n"
    assert expected.startswith("one\n")
    assert expected.endswith(" three")
    assert "[MASK]" not in expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "has no tokenizer, so --prompt must give token ids"),
        (["--prompt=a"], "takes integers"),
        (["--prompt=\udcff"], "not valid text"),
        (["--prompt=1", "--tokens-to-generate=256"], "do not fit the model's 256 positions"),
        (["--prompt=1", "--top-p=2"], "top_p is 2.0"),
        (["--prompt-file=missing.txt"], "cannot read missing.txt"),
        (["--pipeline-model-parallel-size=2"], "must be the number of ranks, which is 1"),
    ],
)
def test_bad_flags_are_named(tmp_path, printed, flags, message):
    saved(tmp_path, tokenizer=None)
    with pytest.raises(SystemExit, match=message):
        printed(*flags)


@needs_mpi
def test_two_ranks_print_the_text_once(tmp_path, printed):
    saved(tmp_path)
    flags = "--prompt=a", "--top-k=5", "--seed=1", "--tokens-to-generate=12"
    command = [*launch_command(2), "-m", "megac", "generate", "--load", tmp_path, "--device=cpu", *flags]
    assert subprocess.run(command, capture_output=True, check=True, timeout=300).stdout.decode() == printed(*flags)
