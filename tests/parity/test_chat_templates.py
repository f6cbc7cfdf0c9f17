"""Published chat templates give the ids and assistant masks of transformers.

The templates are read from trl's package. Published ones have no {% generation %} blocks, so transformers gives them no
mask; it gets trl's marked edition of the same template, and megac both. The vocabulary is SmolLM2's, with each
template's special tokens added.
"""

import json
import re
from importlib.metadata import distribution

import pytest
from support.tokenizers import EXPORTED
from transformers import AutoTokenizer

from megac.convert.tokenizer_files import export_files
from megac.core.files import write_files
from megac.tokenizer import read_chat_template
from megac.tokenizer.huggingface import HuggingFaceTokenizer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Each template's BOS and EOS.
TEMPLATES = {
    "smollm2": ("<|im_start|>", "<|im_end|>"),
    "llama3": ("<|begin_of_text|>", "<|eot_id|>"),
    "llama3_1": ("<|begin_of_text|>", "<|eot_id|>"),
    "qwen2_5": (None, "<|im_end|>"),
    "gemma": ("<bos>", "<eos>"),
    "gemma3": ("<bos>", "<eos>"),
    "mistral": ("<s>", "</s>"),
    "deepseekv3": ("<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"),
}
TOOLS = [{"type": "function", "function": {"name": "count", "description": "<é>", "parameters": {"type": "object"}}}]
CALL = {"type": "function", "function": {"name": "count", "arguments": {"what": "beans"}}}


def talk(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


TALKS = [
    talk("Hello", "Hi."),
    talk(
        "The café's 1,024 beans?\n", " One by one \N{SNOWMAN}\n\n", "assistant", "user", "  Again ", "漢字 \U0001f600"
    ),
    [{"role": "system", "content": "Be brief."}, *talk("Why?", "Because.", "Why?", "Because.")],
]
WITH_TOOLS = [
    *talk("Count the beans."),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "1024"},
    {"role": "assistant", "content": "There are 1,024."},
    *talk("Thanks", "Gladly."),
]


def template(name):
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()


def both(folder, source, bos, eos):
    """Returns our tokenizer and transformers' for one saved folder."""
    peer = AutoTokenizer.from_pretrained(NAME)
    special = sorted(set(re.findall(r"<[|｜][\w▁]+[|｜]>|<\w+_of_turn>", source)))
    peer.add_special_tokens(
        {"eos_token": eos, "additional_special_tokens": special} | ({"bos_token": bos} if bos else {})
    )
    peer.chat_template = source
    peer.save_pretrained(folder)
    return HuggingFaceTokenizer(folder), AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("name", TEMPLATES)
def test_ids_and_masks_are_those_of_transformers(tmp_path, name):
    published, marked = template(name), template(f"{name}_training")
    ours, peer = both(tmp_path, published, *TEMPLATES[name])
    cases = [(messages, None) for messages in (TALKS[:2] if name == "gemma" else TALKS)]  # it has no system role
    for messages, tools in cases + [(WITH_TOOLS, TOOLS)] * (name in ("qwen2_5", "llama3_1")):
        ids = peer.apply_chat_template(messages, tools)["input_ids"]
        prompt = peer.apply_chat_template(messages[:-1], tools, add_generation_prompt=True)["input_ids"]
        expected = peer.apply_chat_template(messages, tools, chat_template=marked, return_assistant_tokens_mask=True)
        assert expected["input_ids"] == ids and 0 < sum(expected["assistant_masks"]) < len(ids)
        for source in (published, marked):
            ours.set_chat_template(source)
            chat = ours.apply_chat_template(messages, tools=tools, with_mask=True)
            assert (chat.ids, chat.assistant_mask.tolist()) == (ids, expected["assistant_masks"])
            assert ours.apply_chat_template(messages[:-1], tools=tools, add_generation_prompt=True).ids == prompt


@pytest.mark.parametrize("kind", ["bytes", "gpt2", "Llama2Tokenizer bpe", "Llama2Tokenizer bpe nfkc", "hf split"])
def test_an_exported_template_gives_our_ids_in_transformers(tmp_path, kind):
    ours = EXPORTED[kind](tmp_path / "source")
    ours.set_chat_template(read_chat_template("basic"))
    write_files(tmp_path / "out", export_files(ours))
    peer = AutoTokenizer.from_pretrained(tmp_path / "out")
    for messages in TALKS:
        assert peer.apply_chat_template(messages)["input_ids"] == ours.apply_chat_template(messages).ids


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "qwen3", "glm4moe", "deepseekv3"])
def test_arguments_in_openais_format_give_the_text_of_the_form_that_the_template_needs(tmp_path, name):
    ours, peer = both(tmp_path, template(name), "<s>", "</s>")
    call = CALL | {"function": CALL["function"] | {"arguments": json.dumps(CALL["function"]["arguments"])}}
    messages = [each | {"tool_calls": [call]} if "tool_calls" in each else each for each in WITH_TOOLS]
    expected = peer.apply_chat_template(messages if name == "deepseekv3" else WITH_TOOLS, TOOLS, tokenize=False)
    assert ours.apply_chat_template(messages, tools=TOOLS).text == expected


def test_qwen3_which_drops_earlier_reasoning(tmp_path):
    ours, peer = both(tmp_path, template("qwen3"), None, "<|im_end|>")
    messages = [each | {"reasoning_content": "Hm."} if each["role"] == "assistant" else each for each in WITH_TOOLS]
    _, ids, mask = ours.apply_chat_template(messages, tools=TOOLS, with_mask=True)
    assert ids == peer.apply_chat_template(messages, TOOLS)["input_ids"]
    assert peer.decode([token for token, trained in zip(ids, mask, strict=True) if trained]) == (
        '<tool_call>\n{"name": "count", "arguments": {"what": "beans"}}\n</tool_call><|im_end|>\n'
        "There are 1,024.<|im_end|>\n<think>\nHm.\n</think>\n\nGladly.<|im_end|>\n"
    )
