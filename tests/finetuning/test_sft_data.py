"""The datasets of --sft: what a sample holds, their order, the cache, and bad files."""

import gzip
import json
from collections import Counter

import numpy as np
import pytest
from support.chat import PLAIN, TALK, chat_folder, conversation, trained_texts, write_lines
from support.jobs import words

from megac import InputError
from megac.data import conversations, preprocessing
from megac.data.sft_dataset import build_sft_datasets
from megac.flags import parse_args

JOB = (
    "--sft --num-layers 1 --hidden-size 16 --num-attention-heads 2 --position-embedding-type rope --micro-batch-size 1"
)
BYTES = "--tokenizer-type ByteTokenizer --chat-template basic"
END = "<|endoftext|>"


def build(*flags, sizes=(None, None, None), tokenizer=BYTES):
    args = parse_args(words(JOB, "--seq-length 128", tokenizer, *flags))
    return args.tokenizer, build_sft_datasets(args, sizes)


def answers(tokenizer, dataset):
    """The trained texts of each sample."""
    samples = (dataset[index] for index in range(len(dataset)))
    return [trained_texts(tokenizer, sample["labels"], sample["loss_mask"]) for sample in samples]


def numbers(tokenizer, dataset):
    return [int(text.removesuffix(END).rstrip("!")) for texts in answers(tokenizer, dataset) for text in texts]


def turns_of(lines):
    return Counter({number: len(conversation(number)) // 2 for number in lines})


@pytest.fixture
def chats(tmp_path):
    return write_lines(tmp_path / "chat.jsonl", map(conversation, range(40)))


def test_an_epoch_holds_each_conversation_whole_and_once(chats):
    tokenizer, (train, valid, test) = build("--data-path", chats)
    assert (valid, test) == (None, None)
    expected = Counter()
    for _, ids, mask in (tokenizer.apply_chat_template(conversation(n), with_mask=True) for n in range(40)):
        expected[tuple(ids[:-1]), tuple(np.where(mask, ids, -100)[1:])] += 1
    found, used = Counter(), 0
    for sample in train:
        used += sample["attention_mask"].sum()
        assert (sample["loss_mask"] == (sample["labels"] != -100)).all()
        assert not sample["loss_mask"][~sample["attention_mask"]].any()
        for start in set(sample["document_starts"][sample["attention_mask"]]):
            own = sample["document_starts"] == start
            assert sample["position_ids"][own].tolist() == list(range(own.sum()))
            found[tuple(sample["tokens"][own]), tuple(sample["labels"][own])] += 1
    assert found == expected
    assert used > 0.8 * 128 * len(train)


def test_each_epoch_has_its_own_order_which_more_samples_do_not_change(chats):
    one, more, other_seed = (
        numbers(tokenizer, datasets[0])
        for tokenizer, datasets in (
            build("--data-path", chats, flags, sizes=(size, 0, 0))
            for flags, size in (("", 1), ("", 60), ("--seed 7", 1))
        )
    )
    second = more[len(one) : 2 * len(one)]
    assert more[: len(one)] == one != second and sorted(second) == sorted(one) != one != other_seed


def test_splits_separate_files_and_blends(chats, tmp_path):
    other = write_lines(tmp_path / "other.jsonl", map(conversation, range(100, 110)))
    tokenizer, splits = build("--data-path", chats, other, "--split 50,30,20")
    lines = [*range(20), *range(100, 105)], [*range(20, 32), 105, 106, 107], [*range(32, 40), 108, 109]
    assert [Counter(numbers(tokenizer, each)) for each in splits] == list(map(turns_of, lines))
    _, (train, valid, test) = build("--train-data-path", chats, "--valid-data-path", other)
    assert (Counter(numbers(tokenizer, valid)), test) == (turns_of(range(100, 110)), None)
    _, (train, *_) = build("--data-path 1", chats, "3", other, sizes=(40, 0, 0))
    assert sum(int(texts[0].removesuffix(END).rstrip("!")) >= 100 for texts in answers(tokenizer, train)) == 30
    with pytest.raises(InputError, match=r"the test split of .*other.jsonl gets no line; change --split"):
        build("--data-path", other, "--split 80,19,1")


def test_the_end_token_is_trained_though_it_is_the_pad_token(tmp_path):
    folder = f"--tokenizer-type HuggingFaceTokenizer --tokenizer-model {chat_folder(tmp_path)}"
    path = write_lines(tmp_path / "chat.jsonl", [TALK])
    tokenizer, (train, *_) = build("--data-path", path, tokenizer=folder)
    assert tokenizer.named_tokens["pad_token"] == "<|close|>"
    assert answers(tokenizer, train) == [["The heron.<|close|>\n", "No 漢字 one.<|close|>\n"]]
    _, (train, *_) = build("--data-path", path, "--sft-train-on all", tokenizer=folder)
    assert answers(tokenizer, train) == [[tokenizer.apply_chat_template(TALK).text.removeprefix("<|open|>")]]


def test_a_template_without_an_end_token_gets_one(tmp_path):
    (tmp_path / "plain.jinja").write_text(PLAIN)
    path = write_lines(tmp_path / "chat.jsonl", [TALK[1:3]])
    tokenizer, (train, *_) = build("--data-path", path, "--chat-template", tmp_path / "plain.jinja")
    assert answers(tokenizer, train) == [[f"The heron.<|close|>\n{END}"]]


def test_the_log_shows_a_sample_and_counts_what_was_cut(tmp_path, capsys):
    def exchange(question, answer):
        return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]

    path = write_lines(tmp_path / "chat.jsonl", [exchange("q" * 40, "a"), exchange("q\x1b", "a" * 20)])
    tokenizer, (train, *_) = build("--data-path", path, "--seq-length 24")
    assert answers(tokenizer, train) == [["a" * 5]]
    log = capsys.readouterr().out
    assert "25 tokens; 1 cut (the first in line 2) and 1 left out (the first in line 1)" in log
    assert "which loses 76 tokens" in log
    assert f"5 of its 25 tokens:\n    masked  'User:\\nq\\x1b{END}Assistant:\\n'\n    trained 'aaaaa'\n" in log
    with pytest.raises(InputError, match="has a token to train on within --seq-length 8"):
        build("--data-path", path, "--seq-length 8")


@pytest.mark.parametrize(
    ("name", "text", "trained"),
    [
        (
            "nemotron-h-aligned",
            "<SPECIAL_10>System\ns /think\n<SPECIAL_11>User\nu\n<SPECIAL_11>Assistant\n{}\n",
            "{}\n",
        ),
        (
            "nemotron-nano-v2",
            "<SPECIAL_10>System\ns\n<SPECIAL_11>User\nu\n<SPECIAL_11>Assistant\n{}\n<SPECIAL_12>\n",
            "{}\n<SPECIAL_12>\n",
        ),
        ("identity", "s /thinku\n{}", "{}"),
        (
            "default",
            "<|open|>system\ns /think<|close|>\n<|open|>user\nu<|close|>\n<|open|>assistant\n{}<|close|>\n",
            None,
        ),
    ],
)
def test_megatrons_formats_take_a_line_as_a_sample(tmp_path, name, text, trained):
    def talk(answer):
        return [{"role": r, "content": c} for r, c in (("system", "s /think"), ("user", "u\n"), ("assistant", answer))]

    special = ["<|open|>", *(f"<SPECIAL_{n}>" for n in (10, 11, 12))]
    flags = (
        f"--tokenizer-type SFTTokenizer --tokenizer-model {chat_folder(tmp_path, additional_special_tokens=special)}"
    )
    path, lines = tmp_path / "chat.jsonl", ["ab", "c", "d"]
    write_lines(path, [[message for answer in line for message in talk(answer)] for line in lines])
    tokenizer, (train, *_) = build("--data-path", path, "--sft-tokenizer-prompt-format", name, tokenizer=flags)
    for sample, line in zip(train, lines, strict=True):
        ids = [tokenizer.tokenize(text.format(answer)) for answer in line]
        assert sample["tokens"][sample["attention_mask"]].tolist() == [token for each in ids for token in each[:-1]]
        assert sample["position_ids"][sample["attention_mask"]].tolist() == [n for e in ids for n in range(len(e) - 1)]
        expected = "".join((trained or text.removeprefix("<|open|>")).format(answer) for answer in line)
        assert tokenizer.detokenize(sample["labels"][sample["loss_mask"] > 0]) == expected


def test_a_file_is_tokenized_once_and_again_when_it_or_the_template_changes(chats, tmp_path, monkeypatch):
    calls, tokenize = [], conversations.encode
    monkeypatch.setattr(conversations, "encode", lambda *given: calls.append(1) or tokenize(*given))
    (tmp_path / "plain.jinja").write_text(PLAIN)
    first, again = (build("--data-path", chats, flags)[1][0] for flags in ("", "--seq-length 64"))
    assert len(calls) == 1 and first.fingerprint != again.fingerprint
    (cache,) = tmp_path.glob("chat.jsonl.cache/*.conversations")
    cache.write_bytes(cache.read_bytes()[:-20])
    with pytest.raises(InputError, match="is damaged: delete it"):
        build("--data-path", chats)
    build("--data-path", chats, "--chat-template", tmp_path / "plain.jinja")
    chats.write_text(chats.read_text().replace("why", "how"))
    assert build("--data-path", chats)[1][0].fingerprint != first.fingerprint
    assert len(build("--data-path", chats, "--data-cache-path", chats / "no folder")[1][0]) == len(first)
    assert len(calls) == 4
    monkeypatch.setattr(conversations, "encode", lambda *given: write_lines(chats, [TALK]) and tokenize(*given))
    with pytest.raises(InputError, match="changed while it was being tokenized"):
        build("--data-path", chats, "--data-cache-path", tmp_path / "new")


def test_workers_and_the_way_a_file_is_saved_change_nothing(chats, tmp_path, monkeypatch):
    tokenizer, (plain, *_) = build("--data-path", chats)
    text = "\ufeff" + chats.read_text().replace("\n", " \r\n\r\n").rstrip()
    (tmp_path / "other.jsonl.gz").write_bytes(gzip.compress(text.encode()))
    monkeypatch.setattr(conversations, "_BYTES_PER_WORKER", 1)
    monkeypatch.setattr(conversations, "_MAX_WORKERS", 2)
    monkeypatch.setattr(preprocessing, "_CHUNK_DOCUMENTS", 7)
    assert answers(tokenizer, build("--data-path", tmp_path / "other.jsonl.gz")[1][0]) == answers(tokenizer, plain)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"messages": [', "not valid JSON"),
        ({"text": "a"}, r"no key 'messages' among \['text'\]"),
        ({"messages": []}, "expected a list of objects"),
        ({"messages": [{"from": "human", "value": "a"}]}, "message 1 is .* expected an object with a role"),
        ({"messages": [TALK[1], {"role": "gpt", "content": "a"}]}, "message 2 has the role 'gpt'"),
        ({"messages": [TALK[1], {"role": "assistant", "content": 7}]}, "message 2 has the content 7"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "message 1 has the content"),
        ({"messages": [TALK[1], {"role": "assistant", "content": "\ud83d"}]}, "half a surrogate pair"),
        ({"messages": TALK[:2]}, "nothing to train on"),
        ({"messages": TALK, "tools": "none"}, "tools is 'none'"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    path = write_lines(tmp_path / "chat.jsonl", [TALK])
    path.write_text(f"{path.read_text()}\n{line if isinstance(line, str) else json.dumps(line)}\n")
    with pytest.raises(InputError, match=rf"chat\.jsonl, line 3\b.*{message}"):
        build("--data-path", path)
    assert [file.suffix for file in tmp_path.glob("chat.jsonl.cache/*")] == [".lock"]


def test_a_tool_call_that_the_template_leaves_out_is_not_trained_as_an_empty_answer(tmp_path):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "mend", "arguments": "{}"}}]}
    untrained, spoken = [TALK[1], call | {"weight": 0}, *TALK[3:]], [TALK[1], call | {"content": "I will."}]
    path = write_lines(tmp_path / "chat.jsonl", [untrained, spoken, [TALK[1], call]])
    tokenizer, (dataset, *_) = build("--data-path", path, "--seq-length 512")
    assert '[{"function": {"name": "mend", "arguments": {}}}]' + END in answers(tokenizer, dataset)[0]
    with pytest.raises(InputError, match="line 3: message 2 has only tool_calls, which the chat template leaves out"):
        build("--data-path", path, ["--chat-template", PLAIN])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tokenizer-type ByteTokenizer", "no chat template: give --chat-template"),
        ("--tokenizer-type NullTokenizer --vocab-size 9", "NullTokenizer cannot tokenize conversations"),
        (f"{BYTES} --glm", "--sft does not work with --glm"),
        (f"{BYTES} --eod-mask-loss", "--sft does not work with --eod-mask-loss"),
        (f"{BYTES} --sft-tokenizer-prompt-format identity", "needs --tokenizer-type SFTTokenizer"),
        (f"{BYTES} --data-path missing.jsonl", "missing.jsonl does not exist"),
    ],
)
def test_what_cannot_work_is_refused(flags, message):
    with pytest.raises(InputError, match=message):
        build(tokenizer=flags)
