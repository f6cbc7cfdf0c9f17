/* GLM's samples and masks. The caller passes the arrays as buffers, so sampling takes nothing from the allocator. */
#include "csrc/data/glm.h"

#include "bindings.h"

/* Unpacks Objective._settings, whose values Python has checked. That tuple must outlive the objective. */
static int as_objective(PyObject *settings, void *destination) {
    mg_glm_objective *o = destination;
    if (!PyArg_Parse(settings, "((llllll)(ll)(ddddddd)(iid)y#)", &o->mask, &o->gmask, &o->smask, &o->eod, &o->sop,
                     &o->eop, &o->slots, &o->suffix_slots, &o->gpt_prob, &o->sent_prob, &o->short_seq_prob,
                     &o->single_span_prob, &o->mask_prob, &o->mean_span, &o->min_gmask_ratio, &o->axes, &o->encoding,
                     &o->mean_answer, &o->ends_sentence, &o->num_sentence_flags))
        return 0;
    const bool is_valid = o->suffix_slots >= 1 && o->slots >= o->suffix_slots && o->mask_prob <= 1 &&
                          o->min_gmask_ratio >= 0 && o->min_gmask_ratio <= 1;
    if (!is_valid)
        PyErr_SetString(PyExc_ValueError, "GLM's objective needs at least one slot, and ratios within [0, 1]");
    return is_valid;
}

static mg_glm_text text_in(const Py_buffer *ids) { return (mg_glm_text){ids->buf, ids->len / (int)sizeof(int32_t)}; }

static mg_glm_slot sample_in(const Py_buffer *rows) {
    return (mg_glm_slot){rows->buf, rows->len / (int)(MG_GLM_ROWS * sizeof(int64_t))};
}

static PyObject *wrap_slot(const mg_glm_slot *slot) {
    return Py_BuildValue("lll", slot->separator, slot->width, slot->length);
}

static PyObject *corrupt_into(const mg_glm_objective *objective, mg_glm_text row, uint64_t number, mg_glm_slot sample) {
    if (objective->slots > mg_min(row.count, sample.columns))
        return PyErr_Format(PyExc_ValueError, "%ld tokens in %ld columns cannot fill %ld slots", row.count,
                            sample.columns, objective->slots);
    mg_glm_slot *slots = mg_calloc((size_t)objective->slots, sizeof *slots);
    if (!slots)
        return mg_py_raise();
    slots[0] = sample;
    const int task = mg_glm_corrupt(objective, row, number, slots);
    const int64_t count = task == MG_GLM_SUFFIX ? objective->suffix_slots : objective->slots;
    PyObject *list = task < 0 ? mg_py_raise() : PyList_New(count);
    for (int64_t i = 0; list && i < count; i++) {
        PyObject *slot = wrap_slot(&slots[i]);
        if (!slot || PyList_SetItem(list, i, slot) < 0)
            Py_CLEAR(list);
    }
    free(slots);
    return list ? Py_BuildValue("iN", task, list) : NULL;
}

static PyObject *corrupt(PyObject *Py_UNUSED(module), PyObject *args) {
    mg_glm_objective objective;
    Py_buffer row, rows;
    unsigned long number;
    if (!PyArg_ParseTuple(args, "O&y*kw*", as_objective, &objective, &row, &number, &rows))
        return NULL;
    PyObject *result = corrupt_into(&objective, text_in(&row), number, sample_in(&rows));
    PyBuffer_Release(&row);
    PyBuffer_Release(&rows);
    return result;
}

static PyObject *lay_out_pair(PyObject *Py_UNUSED(module), PyObject *args) {
    mg_glm_objective objective;
    Py_buffer prompt, answer, rows;
    long first, width;
    if (!PyArg_ParseTuple(args, "O&y*y*w*ll", as_objective, &objective, &prompt, &answer, &rows, &first, &width))
        return NULL;
    mg_glm_slot slot = sample_in(&rows);
    slot.first = first;
    slot.width = width;
    const bool fits = first >= 0 && width >= 2 && width <= slot.columns - first;
    if (fits)
        mg_glm_lay_out_pair(&objective, text_in(&prompt), text_in(&answer), &slot);
    PyBuffer_Release(&prompt);
    PyBuffer_Release(&answer);
    PyBuffer_Release(&rows);
    return fits ? wrap_slot(&slot)
                : PyErr_Format(PyExc_ValueError,
                               "a pair's slot has %ld columns from column %ld, expected 2 or more of %ld", width, first,
                               slot.columns);
}

static PyObject *draw_items(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned long index;
    unsigned salt;
    long items;
    Py_buffer drawn;
    if (!PyArg_ParseTuple(args, "kIlw*", &index, &salt, &items, &drawn))
        return NULL;
    const bool fits = items >= 1 && items <= 1L << 32;
    if (fits)
        mg_glm_draw_items(index, salt, items, drawn.buf, drawn.len / (int)sizeof(int64_t));
    PyBuffer_Release(&drawn);
    return fits ? Py_NewRef(Py_None)
                : PyErr_Format(PyExc_ValueError, "cannot draw from %ld items, only 1 to 2^32", items);
}

/* Fills one sample's row of each part of the mask from its [3, count] separators, widths and lengths. */
static int mask_sample(const int64_t *slots, int64_t count, int64_t sample, mg_tensor *const parts[3]) {
    const int64_t columns = mg_cols(parts[0]), cell = sample * columns;
    mg_glm_slot slot = {0};
    for (int64_t i = 0; i < count; i++, slot.first += slot.width) {
        slot.separator = slots[i];
        slot.width = slots[count + i];
        slot.length = slots[2 * count + i];
        if (slot.separator < 0 || slot.length < 0 || slot.length > slot.width)
            return mg_refuse(MG_EVALUE,
                             "build_mask_matrix: slot %ld of sample %ld has separator %ld, length %ld and width %ld; "
                             "none may be negative, nor the length above the width",
                             i, sample, slot.separator, slot.length, slot.width);
        if (slot.width > columns - slot.first)
            return mg_refuse(MG_EVALUE, "build_mask_matrix: the slots of sample %ld are wider than its %ld columns",
                             sample, columns);
        mg_glm_mask_slot(&slot, mg_data_at(parts[0], cell), mg_data_at(parts[1], cell), mg_data_at(parts[2], cell));
    }
    return slot.first == columns
               ? 0
               : mg_refuse(MG_EVALUE, "build_mask_matrix: the slots of sample %ld cover %ld of its %ld columns", sample,
                           slot.first, columns);
}

static PyObject *mask_of(mg_tensor *slots, int64_t columns) {
    if (!slots)
        return mg_py_raise();
    if (slots->shape.ndim != 3 || slots->shape.dim[1] != 3 || columns > INT32_MAX)
        return PyErr_Format(PyExc_ValueError, "expected slots of shape [samples, 3, count], and under 2^31 columns");
    const mg_shape shape = MG_SHAPE(slots->shape.dim[0], columns);
    mg_tensor *const parts[] = {mg_empty(&mg_cpu, MG_I32, shape), mg_empty(&mg_cpu, MG_I32, shape),
                                mg_empty(&mg_cpu, MG_BOOL, shape)};
    if (!parts[0] || !parts[1] || !parts[2])
        return mg_py_raise();
    for (int64_t sample = 0; sample < shape.dim[0]; sample++)
        if (mask_sample(mg_data_at(slots, sample * 3 * mg_cols(slots)), mg_cols(slots), sample, parts) < 0)
            return mg_py_raise();
    return Py_BuildValue("NNN", mg_py_wrap(parts[0]), mg_py_wrap(parts[1]), mg_py_wrap(parts[2]));
}

static PyObject *mask(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *slots;
    long columns;
    if (!PyArg_ParseTuple(args, "Ol", &slots, &columns))
        return NULL;
    const mg_scope scope = mg_open_scope();
    PyObject *result = mask_of(mg_py_host_integers("the separators and lengths", slots, MG_I64), columns);
    mg_close_scope(scope);
    return result;
}

PyMethodDef mg_glm_functions[] = {
    {"glm_corrupt", corrupt, METH_VARARGS,
     "glm_corrupt(settings, row, number, rows): writes the int32 row's sample into zeroed int64 [5, columns]. Returns "
     "the task, and each slot's (separator, width, length)."},
    {"glm_lay_out_pair", lay_out_pair, METH_VARARGS,
     "glm_lay_out_pair(settings, prompt, answer, rows, first, width): the same for one slot, which it returns."},
    {"glm_draw_items", draw_items, METH_VARARGS,
     "glm_draw_items(index, salt, items, drawn): fills an int64 array with a sample's draws."},
    {"glm_mask", mask, METH_VARARGS,
     "glm_mask(slots, columns): lo, hi and keep, from [samples, 3, count] separators, widths and lengths."},
    {0},
};
