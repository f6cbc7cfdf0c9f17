/* The order of the random draws must not change: it makes a row's sample the one that GLM-130B trained on. */
#include "glm.h"

#include <math.h>
#include <stdlib.h>

#include "csrc/core/error.h"
#include "twister.h"

enum { MAX_SPAN = 39, MIN_TEXT = 32 };

typedef struct {
    int64_t first, count;
} span;

/* The state for sampling one row. `spans` and `scratch` have one entry for each token, and one more. */
typedef struct {
    const mg_glm_objective *objective;
    mg_twister random;
    double cdf[MAX_SPAN]; /* of the lengths 1, 2, ... */
    span *spans;
    int64_t *scratch;
} sampler;

/* As random.Random(random.Random(seed).randrange(2**32)). */
static void seed_twice(mg_twister *g, uint64_t seed) {
    mg_twister_from_seed(g, seed);
    mg_twister_from_seed(g, mg_twister_word(g));
}

static bool bernoulli(sampler *s, double probability) { return mg_twister_uniform(&s->random) < probability; }

static void shuffle_spans(sampler *s, int64_t count) {
    for (int64_t i = count - 1; i > 0; i--) {
        const int64_t other = mg_twister_below(&s->random, i + 1);
        const span saved = s->spans[i];
        s->spans[i] = s->spans[other];
        s->spans[other] = saved;
    }
}

/* The cumulative sum of the Poisson probabilities of 1, 2, ... MAX_SPAN. It is not normalized. */
static void poisson_cdf(double mean, double *cdf) {
    double mass = exp(-mean), total = 0;
    for (int length = 1; length <= MAX_SPAN; length++) {
        mass *= mean / length;
        cdf[length - 1] = total += mass;
    }
}

static int64_t draw_length(sampler *s) {
    const double uniform = mg_twister_uniform(&s->random) * s->cdf[MAX_SPAN - 1];
    int length = 1;
    while (length < MAX_SPAN && s->cdf[length - 1] <= uniform)
        length++;
    return length;
}

static int compare_int64(const void *a, const void *b) {
    const int64_t x = *(const int64_t *)a, y = *(const int64_t *)b;
    return (x > y) - (x < y);
}

/* ---- Choosing the blanks. Each leaves them in s->spans, and returns how many there are. ---- */

static int64_t choose_spans(sampler *s, int64_t tokens) {
    const bool single = bernoulli(s, s->objective->single_span_prob);
    const int64_t wanted = single ? 1 : (int64_t)(s->objective->mask_prob * (double)tokens);
    int64_t count = 0, masked = 0;
    while (masked < wanted)
        masked += s->spans[count++].count = draw_length(s);
    while (count > 1 && masked + count - 1 > tokens)
        masked -= s->spans[--count].count;
    if (masked > tokens)
        masked = s->spans[0].count = tokens;
    shuffle_spans(s, count);
    for (int64_t i = 0; i < count; i++)
        s->scratch[i] = mg_twister_below(&s->random, tokens - masked - count + 2);
    qsort(s->scratch, (size_t)count, sizeof *s->scratch, compare_int64);
    for (int64_t i = 0, before = 0; i < count; before += s->spans[i++].count + 1)
        s->spans[i].first = s->scratch[i] + before;
    return count;
}

static bool ends_sentence(const mg_glm_objective *objective, int32_t id) {
    return id >= 0 && id < objective->num_sentence_flags && objective->ends_sentence[id];
}

static int64_t choose_sentences(sampler *s, mg_glm_text text) {
    int64_t count = 0;
    for (int64_t i = 0, first = 0; i < text.count; i++) {
        const bool ends = ends_sentence(s->objective, text.ids[i]);
        if (ends)
            s->spans[count++] = (span){first, i + 1 - first};
        if (ends || text.ids[i] == s->objective->eod)
            first = i + 1;
    }
    if (bernoulli(s, s->objective->single_span_prob) && count) {
        s->spans[0] = s->spans[mg_twister_below(&s->random, count)];
        return 1;
    }
    shuffle_spans(s, count);
    const int64_t wanted = (int64_t)(s->objective->mask_prob * (double)text.count);
    int64_t taken = 0;
    for (int64_t masked = 0; taken < count && (!taken || masked < wanted); taken++)
        masked += s->spans[taken].count;
    return taken;
}

/* ---- Laying out a slot. What does not fit is dropped. ---- */

static int64_t *row_of(const mg_glm_slot *slot, int row) { return slot->rows + row * slot->columns + slot->first; }

static void append(mg_glm_slot *slot, int64_t id, int64_t target, int64_t position, int64_t block_position) {
    if (slot->length == slot->width)
        return;
    const int64_t column = slot->length++;
    row_of(slot, MG_GLM_TEXT)[column] = id;
    row_of(slot, MG_GLM_TARGET)[column] = target;
    row_of(slot, MG_GLM_LOSS_MASK)[column] = block_position > 0;
    row_of(slot, MG_GLM_POSITION)[column] = position;
    row_of(slot, MG_GLM_BLOCK_POSITION)[column] = block_position;
}

static void append_to_part_a(mg_glm_slot *slot, int64_t id) { append(slot, id, id, slot->separator++, 0); }

/* The targets are the text, and then `eop` if `closed`. The inputs are `sop` and all but the last target. */
static void append_to_part_b(mg_glm_slot *slot, const mg_glm_objective *objective, mg_glm_text text, int64_t position,
                             bool closed) {
    for (int64_t i = 0; i < text.count + closed; i++)
        append(slot, i ? text.ids[i - 1] : objective->sop, i < text.count ? text.ids[i] : objective->eop, position,
               i + 1);
}

/* Renumbers the columns [first, end) from `position` on. */
static void renumber(mg_glm_slot *slot, int64_t first, int64_t end, int64_t position, int64_t step) {
    for (int64_t column = first; column < end; column++)
        row_of(slot, MG_GLM_POSITION)[column] = position + (column - first) * step;
}

static void fill_with_blanks(sampler *s, mg_glm_task task, mg_glm_text text, mg_glm_slot *slot) {
    const mg_glm_objective *objective = s->objective;
    if (bernoulli(s, objective->short_seq_prob) && text.count > MIN_TEXT)
        text.count = MIN_TEXT + mg_twister_below(&s->random, text.count - MIN_TEXT);
    const int64_t count = task == MG_GLM_SPANS ? choose_spans(s, text.count) : choose_sentences(s, text);
    shuffle_spans(s, count);

    /* For a blank's first token, `scratch` holds the blank's length, and then its mask's position. */
    for (int64_t i = 0; i < text.count; i++)
        s->scratch[i] = 0;
    for (int64_t i = 0; i < count; i++)
        s->scratch[s->spans[i].first] = s->spans[i].count;
    for (int64_t i = 0; i < text.count;) {
        const int64_t blank = s->scratch[i];
        s->scratch[i] = slot->separator;
        append_to_part_a(slot, !blank ? text.ids[i] : task == MG_GLM_SPANS ? objective->mask : objective->smask);
        i += blank ? blank : 1;
    }
    for (const span *blank = s->spans; blank < s->spans + count; blank++)
        append_to_part_b(slot, objective, (mg_glm_text){text.ids + blank->first, blank->count},
                         s->scratch[blank->first], true);
}

static void fill_with_suffix(sampler *s, mg_glm_text text, mg_glm_slot *slot) {
    const int64_t shortest = (int64_t)(s->objective->min_gmask_ratio * (double)text.count);
    const int64_t suffix = mg_max(shortest + mg_twister_below(&s->random, text.count - shortest + 1), 1);
    const int64_t context = text.count - suffix;
    for (int64_t i = 0; i < context; i++)
        append_to_part_a(slot, text.ids[i]);
    append_to_part_a(slot, s->objective->gmask);
    append_to_part_b(slot, s->objective, (mg_glm_text){text.ids + context, suffix}, context, false);
    if (s->objective->axes == 1)
        renumber(slot, 0, slot->width, 0, 1);
}

static mg_glm_task choose_task(sampler *s, mg_glm_text row) {
    const mg_glm_objective *objective = s->objective;
    const double uniform = mg_twister_uniform(&s->random);
    for (int64_t i = 0; uniform < objective->sent_prob && i < row.count; i++)
        if (ends_sentence(objective, row.ids[i]))
            return MG_GLM_SENTENCES;
    return uniform < 1 - objective->gpt_prob - objective->sent_prob + objective->sent_prob ? MG_GLM_SPANS
                                                                                           : MG_GLM_SUFFIX;
}

int mg_glm_corrupt(const mg_glm_objective *objective, mg_glm_text row, uint64_t number, mg_glm_slot *slots) {
    sampler s = {objective, .spans = mg_calloc((size_t)row.count + 1, sizeof(span) + sizeof(int64_t))};
    if (!s.spans)
        return -1;
    s.scratch = (int64_t *)(s.spans + row.count + 1);
    poisson_cdf(objective->mean_span, s.cdf);
    seed_twice(&s.random, number);
    const mg_glm_task task = choose_task(&s, row);
    const int64_t count = task == MG_GLM_SUFFIX ? objective->suffix_slots : objective->slots;
    const int64_t tokens = row.count / count, width = slots->columns / count;
    for (int64_t i = 0; i < count; i++) {
        const mg_glm_text text = {row.ids + i * tokens, tokens};
        slots[i] = (mg_glm_slot){slots->rows, slots->columns, i * width, width};
        if (task == MG_GLM_SUFFIX)
            fill_with_suffix(&s, text, &slots[i]);
        else
            fill_with_blanks(&s, task, text, &slots[i]);
    }
    free(s.spans);
    return (int)task;
}

/* Adaptive encoding treats a short answer as a span, at random, with the sum of the slot's ids as the seed. */
static bool is_treated_as_span(const mg_glm_objective *objective, const mg_glm_slot *slot, int64_t answer) {
    if (answer >= MAX_SPAN)
        return false;
    uint64_t seed = 0;
    for (int64_t i = 0; i < slot->length; i++)
        seed += (uint64_t)(row_of(slot, MG_GLM_TEXT)[i] + row_of(slot, MG_GLM_TARGET)[i]);
    mg_twister random;
    seed_twice(&random, seed);
    double cdf[MAX_SPAN];
    poisson_cdf(objective->mean_answer, cdf);
    return mg_twister_uniform(&random) < 1 - exp(-objective->mean_answer) - cdf[answer];
}

void mg_glm_lay_out_pair(const mg_glm_objective *objective, mg_glm_text prompt, mg_glm_text answer, mg_glm_slot *slot) {
    const int64_t capacity = slot->width - 2;
    if (prompt.count + answer.count > capacity)
        prompt.count = mg_min(prompt.count, mg_max(slot->width / 4, capacity - answer.count));
    answer.count = mg_min(answer.count, capacity - prompt.count);
    int64_t blank = 0;
    while (blank < prompt.count && prompt.ids[blank] != objective->mask)
        blank++;
    for (int64_t i = 0; i < prompt.count; i++)
        append_to_part_a(slot, prompt.ids[i]);
    if (blank == prompt.count)
        append_to_part_a(slot, objective->mask);
    append_to_part_b(slot, objective, answer, blank, true);

    if (objective->axes == 2 || blank < prompt.count)
        return;
    if (objective->encoding == MG_GLM_COUNTING)
        renumber(slot, 0, slot->width, 0, 1);
    else if (objective->encoding == MG_GLM_ADAPTIVE && is_treated_as_span(objective, slot, answer.count))
        renumber(slot, blank, slot->width, blank, 0);
    else
        renumber(slot, slot->separator, slot->length, blank, 1);
}

void mg_glm_draw_items(uint64_t index, uint32_t salt, int64_t items, int64_t *drawn, int64_t count) {
    mg_twister random;
    uint32_t key[16];
    mg_twister_from_seed(&random, index);
    for (int i = 0; i < 16; i++)
        key[i] = mg_twister_word(&random) ^ salt;
    mg_twister_from_key(&random, key, 16);
    for (int64_t i = 0; i < count; i++)
        drawn[i] = mg_twister_numpy_below(&random, items);
}

void mg_glm_mask_slot(const mg_glm_slot *slot, int32_t *lo, int32_t *hi, bool *keep) {
    for (int64_t i = 0, column = slot->first; i < slot->width; i++, column++) {
        lo[column] = (int32_t)slot->first;
        hi[column] = (int32_t)(slot->first + mg_max(mg_min(slot->separator, slot->width), i + 1));
        keep[column] = i < slot->length;
    }
}
