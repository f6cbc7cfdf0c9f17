"""The step reaches a model through the forward context: not through `args`, and not through the model's attributes."""

import numpy as np
import pytest
from support.decoding import small_model
from support.ranks import needs_mpi, on_ranks

import megac
from megac import global_vars, mpu, nn
from megac.training.forward_backward import PipelineState, run_micro_batches

TOKENS = np.random.default_rng(0).integers(40, size=(2, 9))


class Unreadable:
    def __getattribute__(self, name):
        pytest.fail(f"the pass read {name} from a global")


def mean_loss(losses):
    return losses.mean(), {"loss": losses.mean(), "length": losses.size(1)}


def run_step(model, forward_step, optimizer, **options):
    options = {"count": 3, "size": 2, "seed": 1, "step": 0} | options
    return run_micro_batches(forward_step, [model], [iter(range(3))], optimizer=optimizer, **options).report()


@pytest.mark.parametrize("family", ["glm", "hybrid"])
@pytest.mark.parametrize("recomputes", [False, True])
def test_the_curriculum_and_the_shrink_step_come_from_the_step_and_not_from_args(family, recomputes):
    """The script may also recompute the whole model, which then runs during the backward pass."""
    settings = {"hidden_dropout": 0, "attention_dropout": 0, "shrink_embedding_gradient_steps": (1, 4)}
    model = small_model(family, shrink_embedding_gradient_alpha=0.2, **settings)
    optimizer, weight = megac.optim.SGD(model), model.embedding.word_embeddings.weight

    def forward_step(batches, model):
        inputs = TOKENS, None, None, TOKENS
        return megac.tensor_parallel.checkpoint(model, *inputs) if recomputes else model(*inputs), mean_loss

    gradients = []
    with global_vars.temporarily_set(args=Unreadable(), tokenizer=Unreadable()):
        for step in (0, 3, 9):
            assert run_step(model, forward_step, optimizer, step=step, curriculum_seqlen=5)["length"] == 5
            gradients.append(weight.grad.numpy())
        assert model(TOKENS, labels=TOKENS).shape == (2, 9)
    for gradient, factor in zip(gradients, (0.2, 0.6, 1), strict=True):
        np.testing.assert_allclose(gradient, factor * gradients[-1], atol=1e-6)


class OwnModel(nn.Module):
    """Follows Megatron's contract for a stage, and builds its own Batch."""

    def __init__(self):
        megac.manual_seed(0)
        self.table = nn.Embedding(40, 8) if mpu.is_pipeline_first_stage() else None
        self.head = nn.Linear(8, 40) if mpu.is_pipeline_last_stage() else None
        self.input_tensor = None
        self.name_parameters()

    def set_input_tensor(self, hidden):
        self.input_tensor = hidden

    def forward(self, tokens, position_ids, keep, labels):
        batch, hidden = megac.Batch(*tokens.shape, keep=keep), self.input_tensor
        if self.table:
            hidden = self.table(batch.pack(tokens))
            batch.add_loss("embedding", hidden.square().sum(-1))
        if not self.head:
            return hidden
        return batch.unpack(nn.functional.cross_entropy(self.head(hidden), batch.pack(labels), reduction="none"))


def attributes(model):
    return {(path, name): id(value) for path, module in model.named_modules() for name, value in vars(module).items()}


def steps_of_both_models(stages):
    """Each micro-batch has its own number of tokens. A whole model outside the pipeline runs beside each stage."""
    teacher, results = small_model("gpt"), []
    mpu.initialize_model_parallel(1, stages)
    for model in (small_model("hybrid"), OwnModel()):
        optimizer, state, changed = megac.optim.SGD(model, lr=0.1), PipelineState(), set()
        before = attributes(model.train())

        def forward_step(batches, model, before=before, changed=changed):
            changed |= {name for (_, name), _ in attributes(model).items() ^ before.items()}
            teacher(TOKENS)
            return model(TOKENS, None, np.arange(9) < [[9], [2 + 3 * next(batches)]], TOKENS), mean_loss

        figures = []
        for step in range(2):
            figures += [*run_step(model, forward_step, optimizer, step=step, pipeline_state=state).values()]
            figures.append(optimizer.step())
        if not isinstance(model, OwnModel):
            figures += megac.generate(model, [[1, 2]], 2, top_k=1)[0]
        changed |= {name for (_, name), _ in attributes(model).items() ^ before.items()}
        results.append((figures, changed, state.sends_headers))
    mpu.destroy_model_parallel()
    return results


@needs_mpi
def test_a_pipeline_sets_no_attribute_of_a_model_except_through_set_input_tensor():
    expected = steps_of_both_models(1)
    for rank, (ours, own) in enumerate(on_ranks(2, steps_of_both_models, 2)):
        assert ours == (pytest.approx(expected[0][0], rel=1e-5), set(), False)
        assert own == (pytest.approx(expected[1][0], rel=1e-5), {"input_tensor"} if rank else set(), True)
