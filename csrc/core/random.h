/* The counters from which all random numbers derive. The training loop sets them before each micro-batch. */
#pragma once
#include "tensor.h"

typedef struct {
    uint64_t seed, step;
    uint64_t sample; /* the next batch's first sample, counted within the step; each batch advances it */
    uint64_t draws;  /* counts the random ops that are not tied to a batch's tokens */
} mg_random_state;
extern mg_random_state mg_process_random;
extern _Thread_local mg_random_state *mg_thread_random; /* if set, this thread uses it instead */
#define mg_random (*(mg_thread_random ? mg_thread_random : &mg_process_random))

uint64_t mg_step_key(void);
uint64_t mg_next_key(void);

/* Everything that determines one dropout mask. */
typedef struct {
    float p;
    uint64_t key;
    mg_tensor *coords; /* int64 [rows], as in mg_dropout, or NULL. A node that needs the mask again saves this */
    bool legacy_mask;  /* as in mg_dropout */
} mg_dropout_state;
int mg_check_dropout(const char *op, mg_dropout_state dropout, const mg_tensor *rows);
mg_dropout mg_dropout_of(mg_dropout_state dropout);

/* Returns a new fp32 tensor of shift + scale * (a standard normal, or a uniform draw from [0, 1)). */
mg_tensor *mg_random_tensor(mg_device *device, mg_shape shape, bool normal, float shift, float scale);
