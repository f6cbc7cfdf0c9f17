/* Protects values in memory that has two users: tensors saved for backward, from in-place writes by users and other
 * libraries; and a `.grad` that a user holds, from later backward passes. */
#pragma once
#include "copy.h"

/* Saves t for a backward pass: a detached view, or a copy if a write to t might not increase its version. */
mg_tensor *mg_save(mg_tensor *t, uint64_t *version);
/* Fails if a saved tensor has been changed in place since mg_save. */
int mg_check_saved(const char *op, mg_tensor *saved, uint64_t version);
/* Call this before another library gets t's address. That library's writes do not increase the version, so tensors
 * already saved are moved to a copy. */
int mg_mark_exported(mg_tensor *t);

/* Returns a tensor that shares t's memory but has its own storage, so that it and its views can later be pointed at a
 * copy. */
mg_tensor *mg_new_alias(mg_tensor *t);
bool mg_is_alias(const mg_tensor *t);
/* Releases *alias, if there is one. Anyone who still holds it keeps a copy of the current values. */
int mg_release_alias(mg_tensor **alias);
