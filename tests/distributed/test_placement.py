"""Which layers each pipeline stage gets, and that such pipelines train, resume and plan as one process does."""

import random

import numpy as np
import pytest
from support.jobs import TINY, curve, train, words
from support.ranks import needs_mpi, on_ranks

from megac import InputError
from megac.commands.pretrain import script_of
from megac.flags import parse_args
from megac.model.placement import parse_layout, place_layers
from megac.testing.layouts import Comparison, compare_layouts

PIPELINE, LAYOUT = "--pipeline-model-parallel-size", "--pipeline-model-parallel-layout"
CHUNKS, GROUP = "--num-virtual-stages-per-pipeline-rank", "--microbatch-group-size-per-virtual-pipeline-stage"
FIRST, LAST = "--decoder-first-pipeline-num-layers", "--decoder-last-pipeline-num-layers"
EMBEDDING, LOSS = "--account-for-embedding-in-pipeline-split", "--account-for-loss-in-pipeline-split"
MTP, UNTIED = "--position-embedding-type rope --mtp-num-layers 2", "--untie-embeddings-and-output-weights"


def placed(ranks, layers, flags):
    args = parse_args(words(TINY, PIPELINE, ranks, "--num-layers", layers, flags), world_size=ranks)
    return place_layers(args.model_config, ranks, args.virtual_pipeline_model_parallel_size or 1)


@pytest.mark.parametrize(
    "ranks, layers, flags, sizes",
    [
        (4, 14, f"{LAYOUT} Et*2|(tt|)*5t|tmmL {MTP}", [2, 2, 2, 2, 2, 2, 1, 1]),
        (2, 3, f"{LAYOUT} E,|t*3|*2L", [0, 3, 0, 0]),
        (4, 6, f"{CHUNKS} 2 {EMBEDDING} {LOSS}", [0, 1, 1, 1, 1, 1, 1, 0]),
        (2, 7, f"--num-layers-per-virtual-pipeline-stage 2 {LOSS}", [2, 2, 2, 1]),
        (2, 5, EMBEDDING, [2, 3]),
        (4, 18, f"{CHUNKS} 2 {FIRST} 2 {LAST} 4", [1, 3, 3, 2, 1, 3, 3, 2]),
        (3, 8, "--standalone-embedding-stage --num-layers-per-virtual-pipeline-stage 2", [0, 2, 2, 0, 2, 2]),
    ],
)
def test_each_stage_gets_the_layers_that_megatron_gives_it(ranks, layers, flags, sizes):
    stages = placed(ranks, layers, flags).layers
    assert [len(stage) for stage in stages] == sizes
    assert [number for stage in stages for number in stage] == list(range(layers))


@pytest.mark.parametrize(
    "flags, message",
    [
        (f"{LAYOUT} Ett|tL", "has 3 t, but the model 4 layers"),
        (f"{LAYOUT} Et|t|ttL", "3 segments, for 2 pipeline stages"),
        (f"{LAYOUT} tEt|ttL", "must have E on its first stage"),
        (f"{LAYOUT} EttttL|", "L on its last"),
        (f"{LAYOUT} E(tt|ttL", r"stray '\('"),
        (f"{LAYOUT} E(t*999999)*999999|L", "more than"),
        (f"{LAYOUT} Ett|ttmL", "has 1 m, but the model 0 depths"),
        (f"{LAYOUT} Ett|tt|m|mL {MTP}", "every m on one stage"),
        (f"{LAYOUT} Ett|tt|mm|L {MTP}", "not on the first rank"),
        (f"{LAYOUT} Ett|ttL {CHUNKS} 2", "exclude each other"),
        (f"{LAYOUT} Ett|ttL {FIRST} 2", "already says where the stages end"),
        (f"{LOSS} {FIRST} 2", "already says where the stages end"),
        (LOSS, "4 layers and the loss do not divide among 2"),
        (f"{FIRST} 1 {CHUNKS} 2", "give a rank 1, which do not divide among 2 virtual stages"),
        (f"{CHUNKS} 2 {GROUP} 1", "too few to fill the pipeline"),
    ],
)
def test_a_placement_that_cannot_work_is_refused(flags, message):
    with pytest.raises(InputError, match=message):
        placed(2, 4, flags)


def test_any_text_is_a_layout_or_is_refused():
    rng, read = random.Random(0), 0
    for _ in range(3000):
        text = "".join(rng.choices([*"EtmL|,()*9x\n", "*2", "(t|)*3"], k=rng.randrange(6)))
        try:
            assert set("".join(parse_layout(text))) <= set("EtmL")
            read += 1
        except InputError as error:
            assert str(error).isprintable()
    assert 500 < read < 2500


COMMON = words(TINY, "--num-layers 4 --micro-batch-size 1 --global-batch-size 7 --adam-eps 1e-2 --init-method-std 0.1")
EXPERTS = "--num-experts 4 --moe-aux-loss-coeff 0.1 --disable-bias-linear"
RECOMPUTE = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
EVEN = "--global-batch-size 8"
CASES = {
    3: [
        ("", f"{PIPELINE} 3 {LAYOUT} Ettt||tL"),
        ("", f"{PIPELINE} 3 {CHUNKS} 2 {EMBEDDING} {LOSS}"),
        ("", f"{PIPELINE} 3 {CHUNKS} 2 --standalone-embedding-stage {GROUP} 4"),
        (f"{MTP} {EXPERTS}", f"{PIPELINE} 3 {LAYOUT} Et|t|t|t|mm|L"),
        (f"{MTP} {UNTIED}", f"{PIPELINE} 3 {LAYOUT} Ett|ttmm|L {RECOMPUTE}"),
    ],
    4: [
        (f"{MTP} --mtp-detach-heads", f"{PIPELINE} 4 {LAYOUT} Etttt|mm||L"),
        (f"{MTP} --mtp-use-repeated-layer --reset-attention-mask", f"{PIPELINE} 4 {LAYOUT} Et|(t|)*3||mm|L"),
        (f"{MTP} {EVEN}", f"{PIPELINE} 2 {LAYOUT} E|ttt|t|mmL --zero-stage 3 {GROUP} 3"),
        ("--global-batch-size 3", f"{PIPELINE} 4 {LAYOUT} E|(t|)*4||L"),
    ],
    6: [
        (
            f"{MTP} --seq-length 15",
            f"{PIPELINE} 3 {LAYOUT} Ett|ttmm|L --tensor-model-parallel-size 2 --sequence-parallel",
        ),
        *((f"{MTP} {EVEN}", f"{PIPELINE} 3 {LAYOUT} Ett|ttmm|L --zero-stage {stage}") for stage in (1, 2, 3)),
        (f"{MTP} --eod-mask-loss", f"{PIPELINE} 3 {LAYOUT} Ett|ttmm|L --context-parallel-size 2"),
        (f"{EVEN} --calculate-per-token-loss", f"{PIPELINE} 3 {LAYOUT} Ett||ttL --zero-stage 3"),
    ],
}


@needs_mpi
@pytest.mark.parametrize("ranks", [3, *(pytest.param(ranks, marks=pytest.mark.long) for ranks in (4, 6))])
def test_every_placement_gives_the_gradients_of_one_process(ranks):
    """Dropout is on, and the pipeline size does not divide the 7 micro-batches."""
    comparisons = [Comparison(script_of("gpt"), words(COMMON, flags), layout) for flags, layout in CASES[ranks]]
    assert compare_layouts(comparisons, ranks, steps=2) == [[]] * len(comparisons)


def one_step_each(job, folder, layouts):
    resuming = words("--load", folder, "--save", folder, "--exit-interval 1")
    return [record for layout in layouts for record in train(job, resuming, layout).history]


@needs_mpi
@pytest.mark.long
@pytest.mark.parametrize("tying", ["", UNTIED])
def test_a_run_resumes_and_evaluates_under_another_placement(tmp_path, tying):
    job = words(COMMON, MTP, tying, "--train-iters 5 --eval-iters 1 --eval-interval 1")
    layouts = [f"{PIPELINE} 3 {LAYOUT} {layout}" for layout in ("Ett|ttmm|L", "Etttt||mmL", "E|tt||tt|mm|L")]
    history = one_step_each(job, tmp_path, [""])
    history += on_ranks(3, one_step_each, job, tmp_path, layouts)[0]
    history += one_step_each(job, tmp_path, [""])
    keys = "lm loss", "mtp_2 loss", "grad norm"
    np.testing.assert_allclose(curve(history, keys), curve(train(job).history, keys), rtol=1e-5)
