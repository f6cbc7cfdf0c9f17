/* Keeping values safe where two parties can reach one piece of memory: what a backward pass has saved, from users and
 * other libraries, and a gradient that a user holds, from later passes. */
#pragma once
#include "copy.h"

/* t's present values for a backward pass, outside the graph. A copy if a write to them could go uncounted. */
mg_tensor *mg_save(mg_tensor *t, uint64_t *version);
/* Refuses if a saved tensor no longer has those values. */
int mg_check_saved(const char *op, mg_tensor *saved, uint64_t version);
/* Call before another library gets t's address. Its writes cannot be counted, so what is saved moves to a copy. */
int mg_mark_exported(mg_tensor *t);

/* A tensor on the memory of t, but with a storage of its own, so that it and its windows can be moved away. */
mg_tensor *mg_new_alias(mg_tensor *t);
bool mg_is_alias(const mg_tensor *t);
/* Lets go of *alias, if there is one. Whoever else holds it is left with a copy. */
int mg_release_alias(mg_tensor **alias);
