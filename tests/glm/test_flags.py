import json
import subprocess
from pathlib import Path

import pytest
from support.glm import recorded

from megac import InputError, global_vars, zero
from megac.flags import parse_args
from megac.model.placement import place_layers
from megac.optim.schedules import BatchSchedule

MODEL = "--num-layers 2 --hidden-size 8 --num-attention-heads 2 --seq-length 512 --position-embedding-type rotary"
JOB = f"{MODEL} --glm --tokenizer-type ByteTokenizer"
LINEAR = recorded("schedules")["curriculum"][0]["config"]


@pytest.fixture
def configured(tmp_path):
    def parse(config, flags="--micro-batch-size 1", ranks=1):
        path = tmp_path / "ds.json"
        path.write_bytes(config if isinstance(config, bytes) else json.dumps(config).encode())
        return parse_args([*JOB.split(), *flags.split(), "--deepspeed_config", path], world_size=ranks)

    return parse


def test_the_job_script_describes_glm_130b(tmp_path):
    script = Path(__file__).parents[2] / "examples" / "pretrain_glm_130b.sh"
    settings = {
        "PATH": "/usr/bin:/bin",
        "LAUNCH": r"printf %s\n",
        "DATA": "text",
        "MULTITASK": "pairs",
        "OUT": tmp_path,
    }
    words = subprocess.run(["bash", script], env=settings, capture_output=True, text=True, check=True).stdout.split()
    assert words[0] == "glm"
    args = parse_args(words[1:], world_size=768)
    config = args.model_config
    assert (args.data_parallel_size, args.zero_stage, args.fp16, args.initial_loss_scale) == (24, 1, True, 2**16)
    assert (args.padded_vocab_size, len(place_layers(config, 8).layers[0])) == (150528, 8)
    matrices = config.num_layers * (4 * config.hidden_size + 3 * config.intermediate_size) + args.padded_vocab_size
    assert round(matrices * config.hidden_size / 1e9, 1) == 128.7


def test_the_deepspeed_config_sets_what_the_flags_leave_out(configured):
    scaling = {
        "loss_scale": 0,
        "initial_scale_power": 12,
        "loss_scale_window": 200,
        "hysteresis": 3,
        "min_loss_scale": 2,
    }
    config = {
        "train_batch_size": 24,
        "gradient_accumulation_steps": 3,
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_clipping": 0.5,
        "fp16": {"enabled": True, **scaling},
        "zero_optimization": {"stage": 2, "overlap_comm": True, "offload_optimizer": {"device": "none"}},
        "amp": {"enabled": False, "opt_level": "O2"},
    }
    args = configured(config, "", ranks=2)
    assert (args.micro_batch_size, args.global_batch_size, args.clip_grad, args.zero_stage) == (4, 24, 0.5, 2)
    assert (args.params_dtype, args.loss_scale, args.initial_loss_scale) == ("float16", None, 4096)
    assert (args.loss_scale_window, args.hysteresis, args.min_loss_scale) == (200, 3, 2)
    assert args.ignored_flags == ["zero_optimization.overlap_comm (in --deepspeed_config)"]
    assert configured({"bfloat16": {"enabled": True}}).bf16
    assert configured(b'\xef\xbb\xbf{\r\n"fp16": {"enabled": true, "loss_scale": 1e3}}').loss_scale == 1000


@pytest.mark.parametrize("case", recorded("schedules")["curriculum"], ids=lambda case: case["config"]["schedule_type"])
def test_the_curriculum_has_the_recorded_lengths(configured, case):
    args = configured({"curriculum_learning": case["config"]})
    assert args.curriculum_seqlen == 512
    assert [[step, args.curriculum_length(step)] for step, _ in case["step_to_seqlen"]] == case["step_to_seqlen"]


@pytest.mark.parametrize("case", recorded("schedules")["rampup"], ids=lambda case: case["start"])
def test_the_batch_ramps_up_as_recorded(case):
    ramp = "--rampup-batch-size {start} {increment} {rampup_samples} --global-batch-size {global_batch_size}"
    schedule = BatchSchedule.from_args(parse_args(f"{JOB} --micro-batch-size 1 {ramp.format(**case)}".split()))
    assert [[seen, schedule.size(seen)] for seen, _ in case["consumed_to_batch"]] == case["consumed_to_batch"]


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        (b'{"train_batch_size": 4,\n}', "", "line 2, column 1: not valid JSON"),
        (b"", "", "not valid JSON"),
        ([], "", "found a JSON list, expected one object"),
        (b'{"fp16": {}, "fp16": {}}', "", "fp16 is repeated"),
        ({"train_batch_size": "4"}, "", "train_batch_size: Expected `int`, got `str`"),
        ({"train_batch_size": True}, "", "train_batch_size: Expected `int`, got `bool`"),
        ({"train_batch_size": 0}, "", "train_batch_size: Expected `int` >= 1"),
        (b'{"gradient_clipping": NaN}', "", "gradient_clipping: Expected `float`"),
        (b'{"gradient_clipping": 1e999}', "", "gradient_clipping: Expected `float`"),
        ({"train_batch_size": 4}, "--global-batch-size 8", "gives 4, which disagrees with --global-batch-size 8"),
        ({"train_batch_size": 4, "gradient_accumulation_steps": 3}, "", "is not the global batch size, 4"),
        ({"fp16": {"enabled": False}}, "--fp16", "fp16.enabled gives false, which disagrees with --fp16"),
        ({"fp16": {"enabled": True}}, "--bf16", "both enabled"),
        ({"fp16": {"enabled": 1}}, "", "fp16.enabled: Expected `bool`"),
        ({"fp16": True}, "", "fp16 is not a key"),
        ({"zero_optimization": {"stage": 1}}, "--zero-stage 3", "disagrees with --zero-stage 3"),
        ({"zero_optimization": {"stage": 4}}, "", "zero_optimization.stage: Expected `int` <= 3"),
        ({"curriculum_learning": LINEAR | {"schedule_type": "custom"}}, "", "'custom', expected one of fixed_linear"),
        ({"zero_optimization": {"offload_param": {"device": "cpu"}}}, "", "offload_param.device is not a key"),
        ({"optimizer": {"type": "Lamb"}}, "", "optimizer.type is not a key that megac implements; give it as flags"),
        ({"curriculum_learning": LINEAR | {"schedule_config": {}}}, "", "total_curriculum_step is missing"),
        ({"curriculum_learning": LINEAR | {"min_difficulty": 4}}, "", "difficulty_step <= min_difficulty"),
    ],
)
def test_an_invalid_deepspeed_config_is_refused_with_the_file_and_the_key(configured, config, flags, message):
    with pytest.raises(InputError, match=f"ds.json.*{message}"):
        configured(config, f"--micro-batch-size 1 {flags}")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data-path text", "needs --length-per-sample"),
        ("--data-path text --length-per-sample 9 --aggregated-samples-per-sequence 2", "--length-per-sample 9 does"),
        ("--train-weighted-split-paths text", "--train-weighted-split-paths is not a flag that megac implements"),
        ("--train-data-path text", "--glm and --train-data-path exclude each other"),
        ("--multitask-data-path a b", "two with --multitask-data-transform-steps"),
        ("--gpt-prob 2", "--gpt-prob is 2"),
        ("--glu-activation geglu --swiglu", "exclude each other"),
        ("--rotary-embedding-2d --position-embedding-type none", "--rotary-embedding-2d needs"),
        ("--rotary-embedding-2d --kv-channels 6", "divides by 4"),
        ("--glm-special-ids 1 2 3 4 5 5", "six different ids"),
        ("--remote-device cpu", "--remote-device"),
        ("--sandwich-ln", "--sandwich-ln"),
        ("--deepspeed_config missing.json", "cannot read missing.json"),
    ],
)
def test_wrong_flags_are_refused_as_they_are_parsed(flags, message):
    with pytest.raises(InputError, match=message):
        parse_args(f"{JOB} --micro-batch-size 1 {flags}".split())


def test_glms_data_flags_imply_glm():
    flags = f"{MODEL} --micro-batch-size 1 --tokenizer-type ByteTokenizer".split()
    assert parse_args(flags).model_config.vocab_size == 257
    assert parse_args([*flags, "--length-per-sample", 500]).model_config.vocab_size == 262


def test_zero_init_checks_the_jobs_stage(configured):
    with global_vars.temporarily_set(args=configured({"zero_optimization": {"stage": 1}})):
        with zero.Init(enabled=False, remote_device="cpu"):
            pass
        with pytest.raises(InputError, match="runs ZeRO stage 1"), zero.Init():
            pass
