/* GLM's blank infilling. A sample is one or more slots side by side. A slot holds Part A (the text with blanks,
 * which attends in both directions), Part B (the removed spans, which is causal), and padding. */
#pragma once
#include "kernels/common.h"

#define MG_GLM_TASKS(X) X(MG_GLM_SPANS) X(MG_GLM_SUFFIX) X(MG_GLM_PAIRS) X(MG_GLM_SENTENCES)
typedef enum { MG_GLM_TASKS(MG_ENUM_MEMBER) } mg_glm_task;

/* How an answer's 1-D positions are numbered. */
#define MG_GLM_ENCODINGS(X) X(MG_GLM_COUNTING) X(MG_GLM_UNIFIED) X(MG_GLM_ADAPTIVE)
typedef enum { MG_GLM_ENCODINGS(MG_ENUM_MEMBER) } mg_glm_encoding;

typedef struct {
    int64_t mask, gmask, smask, eod, sop, eop;
    int64_t slots, suffix_slots; /* slots in a [MASK] or [sMASK] sample, and in a [gMASK] one */
    double gpt_prob, sent_prob, short_seq_prob, single_span_prob, mask_prob, mean_span, min_gmask_ratio;
    int axes; /* position axes: 1 or 2 */
    int encoding;
    double mean_answer;
    const bool *ends_sentence; /* by id; larger ids end no sentence */
    int64_t num_sentence_flags;
} mg_glm_objective;

#define MG_GLM_ROW_KINDS(X) \
    X(MG_GLM_TEXT) X(MG_GLM_TARGET) X(MG_GLM_LOSS_MASK) X(MG_GLM_POSITION) X(MG_GLM_BLOCK_POSITION)
enum { MG_GLM_ROW_KINDS(MG_ENUM_MEMBER) MG_GLM_ROWS };

typedef struct {
    int64_t *rows, columns; /* [MG_GLM_ROWS, columns], zero to begin with */
    int64_t first, width;   /* the slot's columns */
    int64_t separator;      /* the length of Part A, even if the slot's end cuts it */
    int64_t length;         /* without padding */
} mg_glm_slot;

typedef struct {
    const int32_t *ids;
    int64_t count;
} mg_glm_text;

/* Makes a sample from a row of ids, with the row's number in its file as the seed. On entry slots[0] gives `rows` and
 * `columns`. The objective's slot counts must divide both lengths. Returns the task, or -1. */
int mg_glm_corrupt(const mg_glm_objective *objective, mg_glm_text row, uint64_t number, mg_glm_slot *slots);
/* Lays out a prompt and its answer, shortened to fit a slot of at least 2 columns. */
void mg_glm_lay_out_pair(const mg_glm_objective *objective, mg_glm_text prompt, mg_glm_text answer, mg_glm_slot *slot);
/* Draws `count` numbers below `items`, which is at most 2^32, with the sample's index and the salt as the seed. */
void mg_glm_draw_items(uint64_t index, uint32_t salt, int64_t items, int64_t *drawn, int64_t count);
/* Writes one slot's columns of a sample's attention mask: each column's key range, and whether it holds a token. */
void mg_glm_mask_slot(const mg_glm_slot *slot, int32_t *lo, int32_t *hi, bool *keep);
