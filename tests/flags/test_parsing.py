"""Parsing: the outcome of each of Megatron's flags, the settings that flags produce, and the errors."""

import ast
import csv
import functools
import re
import tomllib
from pathlib import Path

import pytest
from support.jobs import MEGATRON, TOKENIZER, words

import megac
from megac.flags import build_parser, parse_args, parser

BASE = "--num-layers 4 --hidden-size 48 --num-attention-heads 4 --seq-length 16 --max-position-embeddings 16"
BASE += " --micro-batch-size 2 --vocab-size 100"
RUN = "--train-iters 10 --lr 1e-3"
with (MEGATRON / "flags.tsv").open() as file:
    RECORDED = list(csv.DictReader(file, delimiter="\t"))


def parse(*flags, **keywords):
    return parse_args(words(BASE, *flags), **keywords)


def test_implemented_flags_have_megatrons_attributes_arities_and_defaults():
    flags, compared = build_parser().flags, 0
    older_spellings = {"--encoder-num-layers", "--encoder-seq-length"}
    for row in RECORDED:
        flag = flags.get(row["flag"])
        if flag is None or flag.is_hidden or row["flag"] in older_spellings:
            continue
        action = flag.action
        arity = {None: "1"}.get(action.nargs, str(action.nargs))
        stated = [row[era] for era in ("default_2024", "default_2026") if row[era] != "absent"]
        defaults = [text if text.startswith("SIG") else ast.literal_eval(text) for text in stated]
        assert action.dest in row["attribute"].split(" > "), row
        assert arity in row["values"].split(" > "), row
        assert action.default in defaults or not (action.default or any(defaults)) or row["flag"] == "--split", row
        compared += 1
    assert compared > 125


def outcome_of(row):
    """Parses one flag with a value that is not its default. test_effects.py checks what implemented flags do."""
    name, arity = row["flag"], row["values"].split(" > ")[-1]
    values = ["bf16" if name.endswith("-dtype") else "3"] * int(arity if arity.isdigit() else 1)
    refusal = f"{name} is refused"
    try:
        return "no effect" if name in parse(name, values).ignored_flags else "implemented"
    except megac.InputError as error:  # Any other error comes from validating an implemented flag's value.
        if "is not a flag" in str(error):
            return "refused without a reason"
        return "refused" if re.match(refusal, str(error)) else "implemented"


def test_every_megatron_flag_is_implemented_ignored_or_refused_as_specified(monkeypatch):
    lists = tomllib.loads(Path(__file__).with_name("megatron_flag_outcomes.toml").read_text())
    expected = {row["flag"]: "refused" for row in RECORDED}
    for key, names in lists.items():
        assert all(expected[name] == "refused" for name in names.split()), "a flag is listed twice"
        expected |= dict.fromkeys(names.split(), "implemented" if key == "implemented" else "no effect")
    monkeypatch.setattr(parser, "build_parser", functools.cache(build_parser))  # Building it takes most of the time.
    assert len(RECORDED) == 900
    assert {row["flag"]: outcome_of(row) for row in RECORDED} == expected


def test_a_repeated_flag_keeps_its_last_value_and_an_equals_sign_works():
    args = parse("--micro-batch-size=3 --lr .01 --min-lr 1.0e-5 --train-iters 5")
    assert (args.micro_batch_size, args.global_batch_size, args.lr, args.min_lr) == (3, 3, 0.01, 1e-5)


@pytest.mark.parametrize(
    "flags, settings",
    [
        (
            "",
            {
                "activation": "gelu_tanh",
                "intermediate_size": 192,
                "query_groups": 4,
                "head_size": 12,
                "vocab_size": 100,
            },
        ),
        ("--no-bias-gelu-fusion", {"activation": "gelu"}),
        (
            "--disable-bias-linear --add-qkv-bias",
            {"activation": "gelu", "add_bias_linear": False, "add_qkv_bias": True},
        ),
        ("--disable-bias-linear --openai-gelu", {"activation": "gelu_tanh"}),
        ("--swiglu --hidden-size 1024", {"activation": "silu", "gate": "first", "intermediate_size": 2688}),
        ("--squared-relu", {"activation": "squared_relu", "gate": None}),
        ("--num-query-groups 4", {"query_groups": 4}),
        ("--group-query-attention", {"query_groups": 1}),
        ("--use-rotary-position-embeddings --no-position-embedding", {"position_embedding_type": "rope"}),
        ("--position-embedding-type rotary", {"rope_scaling_factor": None}),
        ("--position-embedding-type rope --use-rope-scaling", {"rope_scaling_factor": 8.0}),
        ("--window-size 7,0 --layernorm-epsilon 1e-6", {"window_size": 7, "norm_epsilon": 1e-6}),
        ("--bf16 --hidden-dropout 0", {"params_dtype": megac.bfloat16, "hidden_dropout": 0, "attention_dropout": 0.1}),
        ("--padded-vocab-in-softmax", {"softmax_vocab_size": 128}),
        (
            "--checkpoint-activations --checkpoint-num-layers 2",
            {"recompute_method": "uniform", "recompute_num_layers": 2},
        ),
        ("--activations-checkpoint-method block", {"recompute_granularity": "full", "recompute_method": "block"}),
        ("--recompute-activations", {"recompute_granularity": "selective"}),
        ("--sequence-parallel", {"sequence_parallel": False}),
        ([*TOKENIZER, "--vocab-size", 330], {"vocab_size": 330}),
    ],
)
def test_flags_become_the_models_settings(flags, settings):
    config = parse(flags).model_config
    assert {name: getattr(config, name) for name in settings} == settings


def test_the_parallel_sizes_and_the_zero_stage_are_derived():
    flags = "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1"
    args = parse(flags, "--sequence-parallel --use-distributed-optimizer --global-batch-size 12", world_size=12)
    assert (args.data_parallel_size, args.virtual_pipeline_model_parallel_size, args.zero_stage) == (3, 2, 1)
    assert (args.padded_vocab_size, args.model_config.sequence_parallel) == (256, True)
    assert parse("--zero-stage 3 --use-distributed-optimizer").zero_stage == 3
    assert parse("--num-virtual-stages-per-pipeline-rank 2").virtual_pipeline_model_parallel_size is None


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--num-layer 2", "--num-layer is not a flag that megac implements; did you mean --num-layers?"),
        ("--bf16 true", "true is not a flag, nor the value of one"),
        ("--hidden-size 0", "--hidden-size: got '0', expected a whole number"),
        ("--lr nan", "--lr: got 'nan'"),
        ("--seed 0", "--seed"),
        ("--hidden-dropout 1", "--hidden-dropout"),
        ("--window-size 4,4", "expected L,0"),
        ("--optimizer soap", "--optimizer"),
        ("--moe-use-upcycling", "--moe-use-upcycling is refused: megac does not implement upcycling"),
        ("--moe-made-up 3", "--moe-made-up is not a flag"),
        ("--fp8-output-proj", "--fp8-output-proj is refused"),
        ("--num-query-groups 2", "--num-query-groups needs --group-query-attention"),
        ("--position-embedding-type rope --rope-scaling-factor 8", "--rope-scaling-factor needs --use-rope-scaling"),
        ("--rotary-base 500000", "--rotary-base needs --position-embedding-type rope"),
        ("--tokenizer-type ByteTokenizer --tokenizer-model x", "--tokenizer-model needs"),
        ("--use-rotary-position-embeddings --position-embedding-type none", "contradicts"),
        ("--train-samples 1", "--train-samples 1 is less than one batch of 2"),
        ("--fp4-format e2m1", "--fp4-format is refused"),
        ("--data-impl lazy", "--data-impl is refused"),
        ("--use-torch-fsdp2 --zero-stage 1", "ZeRO stage 3, which contradicts --zero-stage 1"),
        ("--fim-data --mock-data", "--fim-data does not work with --mock-data"),
        ("--fim-data --fim-split-sample x", "--fim-split-sample needs --fim-fragment-rate"),
        ("--eval-global-batch-size 3", "of 3 does not divide by --eval-micro-batch-size 2"),
        ("--megatron-fsdp-main-params-dtype bf16", "--megatron-fsdp-main-params-dtype is refused"),
        ("--lr-wsd-decay-iters 5", "--lr-wsd-decay-iters needs --lr-decay-style WSD"),
        ("--batch-size 4", "use --micro-batch-size"),
        ("--context-parallel-size 2", "times --context-parallel-size 2 times"),
        ("--fp16 --bf16", "--fp16 and --bf16 exclude each other"),
        ("--hidden-size 50", "--hidden-size 50 does not divide into 4 attention heads"),
        ("--group-query-attention --num-query-groups 3", "3 query groups"),
        ("--seq-length 17", "--seq-length 17 is more than --max-position-embeddings 16"),
        ("--no-position-embedding", "--no-position-embedding needs"),
        ("--padded-vocab-size 64", "--padded-vocab-size 64 is below"),
        ("--global-batch-size 5", "--global-batch-size of 5 does not divide by --micro-batch-size 2"),
        ("--recompute-granularity full", "needs --recompute-method and --recompute-num-layers"),
        ("--recompute-activations --recompute-method block", "selective takes no"),
        (f"{RUN} --train-samples 5", "--train-iters and --train-samples exclude"),
        (f"{RUN} --rampup-batch-size 2 2 9 --global-batch-size 4", "--train-iters and --rampup-batch-size exclude"),
        ("--rampup-batch-size 2 4 9 --global-batch-size 8", "cannot go from 2 to --global-batch-size 8 by 4s"),
        ("--step-batch-size-schedule 1K:4", "start at 0"),
        ("--step-batch-size-schedule 0:4,1Q:8", "'1Q:8'"),
        (f"{RUN} --min-lr 1", "--min-lr 1.0 is above --lr"),
        (f"{RUN} --lr-warmup-iters 10", "must be shorter than the decay"),
        (f"{RUN} --lr-warmup-iters 1 --lr-warmup-fraction .1", "exclude each other"),
        (f"{RUN} --lr-decay-style WSD", "needs --lr-wsd-decay-iters"),
        ("--weight-decay-incr-style linear", "needs --start-weight-decay and --end-weight-decay"),
        ("--data-path a --mock-data", "--mock-data and --data-path exclude"),
        ("--train-data-path a --split 1,1,1", "--split and --train-data-path exclude"),
        ("--finetune", "--finetune needs --load"),
        ("--save-interval 4 --save-retain-interval 6", "not a multiple"),
        ("--tensor-model-parallel-size 2", "does not divide the number of ranks, 1"),
    ],
)
def test_a_bad_flag_is_refused_by_name(flags, message):
    with pytest.raises(megac.InputError, match=re.escape(message)):
        parse(flags)


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--pipeline-model-parallel-size 4 --num-layers 6", "6 layers do not divide among 4 pipeline stages"),
        ("--tensor-model-parallel-size 4 --num-attention-heads 6", "--num-attention-heads 6 does not divide"),
        ("--tensor-model-parallel-size 4 --ffn-hidden-size 30", "--ffn-hidden-size 30 does not divide"),
        ("--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 3", "4 layers do not divide"),
        ("--pipeline-model-parallel-size 2 --num-virtual-stages-per-pipeline-rank 3", "among 3 virtual stages"),
    ],
)
def test_a_model_that_does_not_divide_among_the_ranks_is_refused(flags, message):
    """No layer vanishes in an uneven split."""
    with pytest.raises(megac.InputError, match=re.escape(message)):
        parse(flags, world_size=4)


@pytest.mark.parametrize(
    "flags, stage",
    [
        ("--use-megatron-fsdp", 3),
        ("--use-megatron-fsdp --data-parallel-sharding-strategy optim_grads --use-distributed-optimizer", 2),
        ("--use-megatron-fsdp --data-parallel-sharding-strategy optim", 1),
        ("--data-parallel-sharding-strategy optim_grads_params", 0),
        ("--use-torch-fsdp2 --bf16 --fp8-format e4m3 --fp8-param-gather", 3),
        ("--use-torch-fsdp2 --torch-fsdp2-no-reshard-after-forward", 2),
    ],
)
def test_fsdps_flags_choose_a_zero_stage(flags, stage):
    assert parse(flags, world_size=2).zero_stage == stage


def test_one_error_lists_every_blocker_with_the_nearest_thing():
    flags = """--optimizer soap --dsa-indexer-topk 8 --num-layer -2 --experimental-attention-variant dsa --lr x
        --fp8-recipe mxfp8 --num-experts 2 --moe-token-dropping --optimizer-cpu-offload --error-injection-rate 0"""
    with pytest.raises(megac.InputError) as raised:
        parse(flags)
    heading, *lines = str(raised.value).splitlines()
    expected = [
        "--experimental-attention-variant, --dsa-indexer-topk are refused.*Mamba layers",
        "--optimizer-cpu-offload is refused.*--zero-stage",
        "--num-layer is not a flag.*did you mean --num-layers",
        "--optimizer: invalid choice.*muon",
        "--lr: got 'x'",
        "mxfp8 is refused.*blockwise",
        "--moe-token-dropping is refused",
    ]
    assert heading == "7 things block this job:"
    assert all(re.search(pattern, line) for pattern, line in zip(expected, lines, strict=True)), lines


def test_flags_without_effect_are_accepted_and_listed():
    flags = ["--use-flash-attn", "--num-workers", "--moe-grouped-gemm", "--no-masked-softmax-fusion"]
    args = parse("--use-flash-attn --num-workers 2 --num-experts 0 --moe-grouped-gemm --no-masked-softmax-fusion")
    assert args.ignored_flags == [*flags, "--num-experts (without expert layers)"]
    assert args.model_config == parse().model_config


def test_a_script_adds_flags_and_fills_only_what_is_unset():
    def more(parser):
        parser.add_argument("--use-mup", type=int)
        return parser

    args = parse("--use-mup 3", extra_args_provider=more, args_defaults={"lr": 0.5, "seed": 1, "hidden_size": 8})
    assert (args.use_mup, args.lr, args.seed, args.hidden_size, args.ignored_flags) == (3, 0.5, 1234, 48, [])


def test_a_scripts_flags_count_as_given_however_they_are_added():
    def more(parser):
        parser.add_argument("--plain")
        parser.add_mutually_exclusive_group().add_argument("--either")
        group = parser.add_argument_group(title="mine")
        group.add_argument("--grouped")
        group.add_mutually_exclusive_group().add_argument("--nested")

    args = parse("--plain 1 --either 2 --grouped 3 --nested 4 --log-interval 5", extra_args_provider=more)
    assert args.given - parse().given == {"plain", "either", "grouped", "nested", "log_interval"}
    added = set(ast.literal_eval(args.recipe)) - set(ast.literal_eval(parse().recipe))
    assert added == {("plain", "1"), ("either", "2"), ("grouped", "3"), ("nested", "4")}
    with pytest.raises(megac.InputError, match=r"did you mean --grouped\?"):
        parse("--groupd 3", extra_args_provider=more)


def test_a_data_args_file_may_have_a_bom_crlf_and_blank_lines(tmp_path):
    (tmp_path / "list").write_bytes("\ufeff0.3 a\r\n\r\n0.7 b".encode())
    assert parse("--data-args-path", tmp_path / "list").data_path == ["0.3", "a", "0.7", "b"]
