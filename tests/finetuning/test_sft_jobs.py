"""Jobs with --sft: packing changes no loss, and they resume, chat, export and run in every layout."""

import json

import numpy as np
import pytest
from support.chat import PLAIN, chat_folder, conversation, write_lines
from support.jobs import curve, example, train, words
from support.ranks import needs_mpi, on_ranks

import megac
from megac.commands.pretrain import script_of
from megac.convert import tokenizer_files
from megac.convert.exporting import export_model
from megac.testing.layouts import Comparison, compare_layouts

SIZES = """--sft --num-layers 2 --hidden-size 32 --num-attention-heads 4 --seq-length 127 --micro-batch-size 1
    --global-batch-size 2 --train-iters 4 --lr 1e-2 --eval-iters 0 --log-interval 1 --device cpu"""
BYTES = "--tokenizer-type ByteTokenizer --chat-template basic"
ROPE = "--position-embedding-type rope"
HYBRID = "--position-embedding-type none --mamba-head-dim 8 --mamba-state-dim 8 --mamba-num-groups 2"
HYBRID += " --hybrid-layer-pattern M*"
TENSOR, PIPELINE = "--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2"
RECOMPUTE = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"


def family_of(flags):
    return "mamba" if "pattern" in flags else "gpt"


@pytest.fixture
def base(tmp_path):
    return words(SIZES, "--data-path", write_lines(tmp_path / "chat.jsonl", map(conversation, range(12))))


@pytest.mark.parametrize("flags", ["--max-position-embeddings 512", f"{ROPE} --mtp-num-layers 2", f"{HYBRID}/M"])
def test_packed_conversations_have_the_losses_that_each_has_alone(base, flags):
    one_sample = "--seq-length 512 --global-batch-size 1 --train-iters 1 --lr 0 --init-method-std 0.3"
    no_dropout = "--hidden-dropout 0 --attention-dropout 0"
    model, (step,) = train(BYTES, flags, one_sample, no_dropout, family=family_of(flags), base=base)
    sums, counts = {}, {}
    for number in range(12):
        _, ids, mask = model.tokenizer.apply_chat_template(conversation(number), with_mask=True)
        with megac.collect_aux_losses() as aux:
            total = model.train()([ids[:-1]], labels=[np.where(mask, ids, -100)[1:]]).sum().item()
        for depth, (name, value) in enumerate([("lm loss", None), *aux.by_name().items()]):
            count = mask[1 + depth :].sum()
            sums[name] = sums.get(name, 0) + (value.item() * count if depth else total)
            counts[name] = counts.get(name, 0) + count
    assert {name: step[name] for name in sums} == pytest.approx({n: sums[n] / counts[n] for n in sums}, rel=1e-5)


def test_padding_never_reaches_the_layers(base):
    script_step, rows = example()["forward_step"], []

    def forward_step(iterator, model):
        batch = next(iterator)
        forward = model.decoder.forward
        model.decoder.forward = lambda hidden, batch: rows.append(len(hidden)) or forward(hidden, batch)
        rows.append(batch["attention_mask"].sum())
        return script_step(iter([batch]), model)

    train(BYTES, ROPE, "--seq-length 1024 --global-batch-size 1 --train-iters 1", base=base, forward_step=forward_step)
    assert rows[0] == rows[1] < 512


def test_a_job_resumes_bit_for_bit_across_epochs(base, tmp_path, capsys):
    flags = ROPE, "--split 75,25,0 --eval-iters 1 --eval-interval 2"
    _, whole = train(BYTES, *flags, base=base)
    train(BYTES, *flags, "--exit-interval 1 --save", tmp_path / "saved", base=base)
    _, resumed = train(*flags, "--load", tmp_path / "saved", base=base)  # the checkpoint has the template
    assert (curve(resumed), resumed.evaluations) == (curve(whole)[1:], whole.evaluations)
    assert "WARNING" not in capsys.readouterr().out


def test_a_base_model_learns_to_answer_and_to_stop_and_exports_both(base, tmp_path):
    folder = chat_folder(tmp_path / "base", None, eos_token="<|endoftext|>")
    (tmp_path / "chat.jinja").write_text(PLAIN)
    talk = [{"role": "user", "content": "Who mends the net?"}, {"role": "assistant", "content": "The heron."}]
    llama = "--swiglu --normalization RMSNorm --disable-bias-linear --train-iters 30 --hidden-dropout 0"
    flags = (
        "--tokenizer-type HuggingFaceTokenizer --tokenizer-model",
        folder,
        "--chat-template",
        tmp_path / "chat.jinja",
    )
    data = write_lines(tmp_path / "one.jsonl", [talk])
    train(ROPE, llama, *flags, "--data-path", data, "--save", tmp_path / "saved", base=base)
    model = megac.load(tmp_path / "saved")
    prompt = model.tokenizer.apply_chat_template(talk[:1], add_generation_prompt=True).ids
    (ids,) = megac.generate(model, [prompt], 20, stop_tokens=model.tokenizer.end_tokens)
    assert model.tokenizer.detokenize(ids[len(prompt) :]) == "The heron.<|close|>"
    export_model(megac.checkpoint.find(tmp_path / "saved"), tmp_path / "out")
    assert ids[-1] in json.loads((tmp_path / "out" / "generation_config.json").read_text())["eos_token_id"]
    assert tokenizer_files.read(tmp_path / "out").chat_templates == {"default": PLAIN}


def test_cuda_gives_the_losses_of_the_cpu(base, cuda):
    flags = BYTES, ROPE, "--num-layers 1 --train-iters 2 --global-batch-size 1 --bf16 --mtp-num-layers 1"
    ours, theirs = (train(*flags, "--device", device, base=base)[1] for device in ("cuda", "cpu"))
    keys = "lm loss", "mtp_1 loss", "grad norm"
    np.testing.assert_allclose(curve(ours, keys), curve(theirs, keys), rtol=2e-2)


def assert_layouts_match(base, cases, ranks):
    common = words(base, BYTES, "--adam-eps 1e-2 --init-method-std 0.1 --global-batch-size 4")
    comparisons = [Comparison(script_of(family_of(flags)), words(common, flags), layout) for flags, layout in cases]
    found = compare_layouts(comparisons, ranks, steps=2)
    assert [(case, differences[:3]) for case, differences in zip(cases, found, strict=True) if differences] == []


@needs_mpi
def test_two_ranks_match_one_process(base):
    cases = [
        (f"{ROPE} --mtp-num-layers 1", f"{TENSOR} --sequence-parallel"),
        (f"{HYBRID} --calculate-per-token-loss", PIPELINE),
        (f"{ROPE} --micro-batch-size 2", f"--zero-stage 3 {RECOMPUTE}"),
    ]
    assert_layouts_match(base, cases, 2)


def without_any_label(base):
    step = example()["forward_step"]

    def forward_step(iterator, model):
        return step(iterator and (each | {"labels": np.full_like(each["labels"], -100)} for each in iterator), model)

    layouts = f"{TENSOR} --sequence-parallel", "--zero-stage 3"
    runs = (train(BYTES, ROPE, "--train-iters 1", layout, base=base, forward_step=forward_step) for layout in layouts)
    return [curve(history, ("lm loss", "grad norm")) for _, history in runs]


@pytest.mark.long
@needs_mpi
def test_ranks_take_a_batch_whose_labels_are_all_ignored(base):
    assert on_ranks(2, without_any_label, base)[-1] == [[(0, 0)]] * 2


@pytest.mark.long
@needs_mpi
def test_four_ranks_match_one_process(base):
    cases = [
        (f"{ROPE} --num-layers 4", f"{TENSOR} {PIPELINE} --num-layers-per-virtual-pipeline-stage 1"),
        (f"{HYBRID}/M", f"{TENSOR} --sequence-parallel {PIPELINE} {RECOMPUTE}"),
        (f"{ROPE} --calculate-per-token-loss", f"{PIPELINE} --zero-stage 1"),
        (f"{ROPE} --num-experts 4", f"{TENSOR} --sequence-parallel --expert-model-parallel-size 2 --zero-stage 2"),
    ]
    assert_layouts_match(base, cases, 4)
