/* The values that an honest client keeps in the cache. Both clients use the same keys in the same
 * namespace, and each one's values have its secret. */
#pragma once

#include "tests/fuzz/direct/client.h"

/* A key is one byte, which is below this. */
enum { VALUE_KEYS = 16 };

uint32_t value_size(uint8_t key);
void value_append(struct queue *queue, enum who owner, uint8_t key);

/* For a call of the cache that has succeeded. */
void values_follow_reply(struct client *client, const void *reply);
