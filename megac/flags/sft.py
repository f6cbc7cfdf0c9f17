"""The flags of supervised fine-tuning (SFT) on conversations, and the chat template that they give the tokenizer."""

from argparse import ArgumentParser, Namespace

from megac.errors import InputError
from megac.flags.types import FlagGroup, flag_name, path
from megac.tokenizer import read_chat_template
from megac.tokenizer.base import GENERATION_CONFIG_FILE
from megac.tokenizer.prompt_formats import PROMPT_FORMATS

_REFUSED = {
    "glm": "GLM's objective has --multitask-data-path for prompts and answers",
    "mock_data": "it reads conversations from --data-path",
    "eod_mask_loss": "the loss covers the assistant's turns and their end tokens",
    **dict.fromkeys(("reset_position_ids", "reset_attention_mask"), "it restarts both at each conversation"),
}


def add_flags(parser: ArgumentParser) -> None:
    add = FlagGroup(parser, "Fine-tuning on conversations")
    add.switch("--sft", 'the data is JSON Lines, with {"messages": [...]} on each line')
    add.value("--sft-train-on", ("assistant", "all"), "assistant", "whose turns the loss covers")
    template = "a Jinja file, or `basic`, in place of the tokenizer's chat template; checkpoints keep it"
    add.value("--chat-template", path, None, template, metavar="FILE")
    formats = tuple(PROMPT_FORMATS)
    add.value("--sft-tokenizer-prompt-format", formats, formats[0], "the template of --tokenizer-type SFTTokenizer")


def resolve(args: Namespace) -> None:
    for name, reason in _REFUSED.items():
        if args.sft and getattr(args, name):
            raise InputError(f"--sft does not work with {flag_name(name)}: {reason}")
    if "sft_train_on" in args.given and not args.sft:
        raise InputError("--sft-train-on needs --sft")
    if args.tokenizer_type != "SFTTokenizer":
        if "sft_tokenizer_prompt_format" in args.given:
            raise InputError("--sft-tokenizer-prompt-format needs --tokenizer-type SFTTokenizer")
    elif args.sft_tokenizer_prompt_format == "default":
        args.sft_train_on = args.sft_train_on if "sft_train_on" in args.given else "all"  # as in Megatron
    elif args.chat_template:
        raise InputError("with SFTTokenizer, --chat-template needs --sft-tokenizer-prompt-format default")
    if args.sft and (args.data_path or args.data_args_path):
        args.split = args.split or "100,0,0"
    if args.sft and args.dataloader_inter_document_masking:
        args.ignored_flags.append("--dataloader-inter-document-masking (always the case with --sft)")


def set_chat_template(args: Namespace) -> None:
    """Also has generation stop at the token that closes a turn, which a base model's settings do not name."""
    template = read_chat_template(args.chat_template) if args.chat_template else None
    if args.tokenizer_type == "SFTTokenizer":
        template = template or PROMPT_FORMATS[args.sft_tokenizer_prompt_format]
    if (tokenizer := args.tokenizer) is None:  # `megac plan` needs none, and the datasets ask for it
        if args.chat_template:
            raise InputError("--chat-template needs a tokenizer")
        return
    if template:
        tokenizer.set_chat_template(template)
    if (args.sft or template) and set(ends := tokenizer.chat_end_tokens) != set(tokenizer.end_tokens):
        settings = {**tokenizer.imported.get(GENERATION_CONFIG_FILE, {}), "eos_token_id": ends}
        tokenizer.imported = {**tokenizer.imported, GENERATION_CONFIG_FILE: settings}
