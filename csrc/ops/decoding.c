#include "decoding.h"

#include <inttypes.h>

mg_tensor *mg_attention_with_kv_cache(mg_tensor *qkv, mg_head_layout heads, const mg_batch *batch, mg_tensor *cache) {
    if (!cache || mg_expect_tokens("attention", qkv, batch, mg_qkv_width(heads)) < 0)
        return NULL;
    if (mg_needs_grad(&qkv, 1))
        return mg_fail(MG_ESTATE, "attention: no gradient flows through a cache; decode under no_grad");
    if (!batch->cache_ranges)
        return mg_fail(MG_ESTATE, "attention: the layer has a cache, but the batch has no place in it");
    if (mg_check_cache(qkv, heads, cache, batch->host_cache_ranges) < 0)
        return NULL;
    const mg_append_kv_args args = {qkv->dtype,
                                    batch->tokens,
                                    heads.groups,
                                    heads.head_size,
                                    mg_qkv_view(qkv, heads, heads.heads_per_group),
                                    mg_key_ranges_of(batch->cache_ranges).hi,
                                    mg_data(cache)};
    if (batch->tokens && mg_kernels_of(qkv)->decoding->remember(&args) < 0)
        return NULL;
    if (batch->resumes)
        return mg_attend_cache(qkv, heads, cache, batch->host_cache_ranges, batch->cache_ranges);
    return mg_attention(qkv, heads, batch, mg_batch_noise(batch, 0, 0));
}

mg_tensor *mg_new_rules(int64_t count) {
    return mg_empty(&mg_cpu, MG_I32, MG_SHAPE(count, sizeof(mg_rule) / sizeof(int32_t)));
}

static int check_rule(const mg_rule *rule, int tokens) {
    if (mg_max(rule->forced, rule->banned) >= tokens)
        return mg_refuse(MG_EINDEX, "choose: a rule names token %d of %d", (int)mg_max(rule->forced, rule->banned),
                         tokens);
    if (!(rule->inverse_temperature > 0 && isfinite(rule->inverse_temperature) && rule->top_p >= 0 && rule->top_k >= 0))
        return mg_refuse(MG_EVALUE,
                         "choose: temperature %g, top_k %d and top_p %g; expected a positive one, and 0 or more",
                         1 / rule->inverse_temperature, rule->top_k, rule->top_p);
    return 0;
}

mg_tensor *mg_choose(mg_tensor *logits, mg_tensor *rules, int classes, int tokens, int listed) {
    if (!rules || mg_expect_float("choose", "the logits", logits) < 0)
        return NULL;
    const int64_t rows = mg_rows(logits);
    if (mg_rows(rules) != rows || classes > mg_min(mg_cols(logits), 1 << 30) || tokens < 1 || tokens > classes ||
        listed < 0 || listed > tokens)
        return mg_fail(MG_EVALUE, "choose: logits %s do not fit %" PRId64 " rules, %d classes, %d tokens and %d listed",
                       mg_show(logits->shape).text, mg_rows(rules), classes, tokens, listed);
    for (int64_t row = 0; row < rows; row++)
        if (check_rule((const mg_rule *)mg_data(rules) + row, tokens) < 0)
            return NULL;
    mg_tensor *choices = mg_empty(mg_device_of(logits), MG_I32, MG_SHAPE(rows, 1 + listed, 2));
    if (!choices || !(rules = mg_to_device(rules, mg_device_of(logits))))
        return NULL;
    const mg_choose_args args = {logits->dtype,   rows,           mg_cols(logits), classes, tokens, listed,
                                 mg_data(logits), mg_data(rules), mg_data(choices)};
    return rows && mg_kernels_of(logits)->decoding->choose(&args) < 0 ? NULL : choices;
}
