"""Chat templates written for the tests, in the styles of published ones, and a tokenizer and conversations for them."""

import json
import random

from support.tokenizers import folder_with

from megac.tokenizer.huggingface import HuggingFaceTokenizer

_PROMPT = "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
PLAIN = "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content | trim }}<|close|>\n{% endfor %}" + _PROMPT
MARKED = (
    "{% for m in messages %}<|open|>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content | trim }}<|close|>\n{% endgeneration %}"
    "{% else %}{{ m.content | trim }}<|close|>\n{% endif %}{% endfor %}" + _PROMPT
)
# Only the last turn keeps its reasoning.
REWRITING = PLAIN.replace("m.content | trim", "m.content if loop.last else m.content.split('</think>')[-1]")
TALK = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Who mends the net?"},
    {"role": "assistant", "content": "The heron."},
    {"role": "user", "content": "And the café?"},
    {"role": "assistant", "content": "No 漢字 one."},
]


def chat_folder(folder, template=PLAIN, source="json", **settings):
    """The token that pads also ends a turn, as in many published tokenizers."""
    special = {
        "eos_token": "<|close|>",
        "pad_token": "<|close|>",
        "additional_special_tokens": ["<|open|>", "<|aside|>"],
    }
    return folder_with(folder, source, **special | {"chat_template": template} | settings)


def chat_tokenizer(folder, template=PLAIN, **settings):
    return HuggingFaceTokenizer(chat_folder(folder, template, **settings))


def trained_texts(tokenizer, ids, mask):
    """The text of each run of ids that the mask selects."""
    runs = []
    for at, token in enumerate(ids):
        if mask[at]:
            runs += [] if at and mask[at - 1] else [[]]
            runs[-1].append(token)
    return [tokenizer.detokenize(run) for run in runs]


def conversation(number):
    """Of one or two exchanges. Every answer names the conversation."""
    choose, messages = random.Random(number), []
    for _ in range(choose.randint(1, 2)):
        messages.append({"role": "user", "content": "why? " * choose.randint(1, 2)})
        messages.append({"role": "assistant", "content": f"{number}" + "!" * choose.randint(0, 5)})
    return messages


def write_lines(path, conversations):
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in conversations))
    return path
