/* The vocabulary-parallel layers: the embedding, and the LM head with its cross-entropy. */
#include "layer.h"

#include "csrc/core/graph.h"
#include "csrc/ops/ignored_labels.h"

enum { WEIGHT };

typedef struct {
    mg_tp_layer base;
    long size; /* the vocabulary's size over all ranks; further rows are padding */
    float grad_scale, softcap;
    bool recomputes;
} vocabulary_layer;
#define SELF ((vocabulary_layer *)self)

static mg_tensor *weight_and_shard(PyObject *self, mg_tensor_parallel *tp, mg_vocab_range *shard) {
    mg_tensor *weight = mg_py_tensor_parallel(self, tp) < 0 ? NULL : mg_py_tensor(mg_member(self, WEIGHT));
    if (!weight)
        return NULL;
    const int64_t rows = mg_rows(weight), first = rows * mg_group_rank(tp->group);
    if (weight->shape.ndim != 2 || SELF->size < 1 || SELF->size > rows * mg_group_size(tp->group))
        return mg_fail(MG_EVALUE, "%s: a weight of shape %s cannot hold %ld entries", Py_TYPE(self)->tp_name,
                       mg_shape_str(weight->shape).text, SELF->size);
    *shard = (mg_vocab_range){mg_min(mg_max(SELF->size - first, 0), rows), first, tp->group};
    return weight;
}

static mg_tensor *look_up(PyObject *self, PyObject *ids, const char *what) {
    mg_tensor_parallel tp;
    mg_vocab_range shard;
    mg_tensor *weight = weight_and_shard(self, &tp, &shard);
    if (!weight)
        return NULL;
    mg_tensor *index = mg_py_as_tensor(ids);
    if (mg_is_graph_input(index) && !tp.group)
        index = mg_check_at_launch(what, index, SELF->size);
    else
        index = mg_local_indices(mg_checked_indices(what, index, SELF->size), shard.first, shard.count);
    return mg_leave_tp_region(mg_take_rows(weight, index, SELF->grad_scale), tp);
}

static PyObject *embedding_forward(PyObject *self, PyObject *args) {
    PyObject *ids;
    const char *what = "token id";
    return PyArg_ParseTuple(args, "O|s", &ids, &what) ? MG_TENSOR_RESULT(look_up(self, ids, what)) : NULL;
}

/* softcap * tanh(logits / softcap), computed in fp32. */
static mg_tensor *cap_logits(mg_tensor *logits, float softcap) {
    if (!logits || softcap == 0)
        return logits;
    if (mg_check_softcap("head", softcap) < 0)
        return NULL;
    mg_tensor *scaled = MG_MAP(MG_MUL, MG_T(mg_cast(logits, MG_F32)), MG_F(1 / (double)softcap));
    return mg_cast(MG_MAP(MG_MUL, MG_T(MG_MAP(MG_TANH, MG_T(scaled))), MG_F(softcap)), logits->dtype);
}

static mg_tensor *run_lm_head(PyObject *self, mg_tensor *x, PyObject *labels, int64_t tokens) {
    mg_tensor_parallel tp;
    mg_vocab_range shard;
    mg_tensor *weight = weight_and_shard(self, &tp, &shard);
    if (!weight || !(x = mg_enter_tp_region(x, tp, tokens)))
        return NULL;
    if (labels != Py_None)
        return mg_lm_head_loss_of_targets(x, (mg_lm_head){weight, SELF->grad_scale, SELF->recomputes, SELF->softcap},
                                          mg_py_as_tensor(labels), SELF->size, shard);
    mg_tensor *logits = cap_logits(mg_lm_head_logits(x, weight, SELF->grad_scale), SELF->softcap);
    return logits && !tp.group ? mg_narrow(logits, logits->shape.ndim - 1, 0, SELF->size) : logits;
}

static PyObject *lm_head_forward(PyObject *self, PyObject *args, PyObject *kwargs) {
    PyObject *x, *labels = Py_None;
    long tokens = -1;
    return MG_PARSE("O|Ol", MG_NAMES("x", "labels", "tokens"), &x, &labels, &tokens)
               ? MG_TENSOR_RESULT(run_lm_head(self, mg_py_tensor(x), labels, tokens))
               : NULL;
}

static PyMemberDef members[] = {
    MG_OBJECT_MEMBER("weight", WEIGHT),
    MG_TP_MEMBERS,
    MG_VALUE_MEMBER(vocabulary_layer, size, T_LONG),
    MG_VALUE_MEMBER(vocabulary_layer, grad_scale, T_FLOAT),
    MG_VALUE_MEMBER(vocabulary_layer, softcap, T_FLOAT), /* of the LM head's logits */
    MG_VALUE_MEMBER(vocabulary_layer, recomputes, T_BOOL),
    {0},
};
static PyMethodDef embedding_methods[] = {
    {"forward", embedding_forward, METH_VARARGS,
     "forward(ids, what='token id'): looks up the ids' rows. `what` names an id in errors."},
    {0},
};
static PyMethodDef lm_head_methods[] = {
    {"forward", MG_KEYWORDS(lm_head_forward),
     "forward(x, labels=None, tokens=-1): the logits, or given labels, each row's fp32 loss. Under tensor parallelism "
     "the logits are this rank's shard, with the vocabulary padding."},
    {0},
};

PyType_Spec mg_embedding_spec =
    MG_LAYER_TYPE_SPEC("Embedding", vocabulary_layer, "An embedding table.", members, embedding_methods);
PyType_Spec mg_lm_head_spec =
    MG_LAYER_TYPE_SPEC("LMHead", vocabulary_layer, "The output layer and its loss.", members, lm_head_methods);
