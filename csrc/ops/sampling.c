/* Sampling each row's next token from its logits. No gradient flows through it. */
#include "fused.h"

#include <inttypes.h>

mg_tensor *mg_new_sampling_params(int64_t count) {
    return mg_empty(&mg_cpu, MG_I32, MG_SHAPE(count, sizeof(mg_sampling_params) / sizeof(int32_t)));
}

/* The caller has checked the params' values, which a CUDA graph has only on the device. */
mg_tensor *mg_sample(mg_tensor *logits, mg_tensor *params, int softmax_vocab_size, int sampled_vocab_size,
                     int top_logprobs) {
    if (!params || mg_expect_float("sample", "the logits", logits) < 0)
        return NULL;
    const int64_t rows = mg_rows(logits);
    if (mg_rows(params) != rows || softmax_vocab_size > mg_min(mg_cols(logits), 1 << 30) || sampled_vocab_size < 1 ||
        sampled_vocab_size > softmax_vocab_size || top_logprobs < 0 || top_logprobs > sampled_vocab_size)
        return mg_fail(MG_EVALUE,
                       "sample: logits %s do not fit %" PRId64
                       " sampling parameters, a softmax over %d ids, %d ids to sample from and %d top logprobs",
                       mg_shape_str(logits->shape).text, mg_rows(params), softmax_vocab_size, sampled_vocab_size,
                       top_logprobs);
    mg_tensor *results = mg_empty(mg_device_of(logits), MG_I32, MG_SHAPE(rows, 1 + top_logprobs, 2));
    if (!results || !(params = mg_to_device(params, mg_device_of(logits))))
        return NULL;
    const mg_sample_args args = {logits->dtype,      rows,         mg_cols(logits), softmax_vocab_size,
                                 sampled_vocab_size, top_logprobs, mg_data(logits), mg_data(params),
                                 mg_data(results)};
    return rows && mg_kernels_of(logits)->sample(&args) < 0 ? NULL : results;
}
