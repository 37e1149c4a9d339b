/* The inner loops of one token's attention.
 *
 * The keys are taken a block at a time, which stays in the cache for all the heads that share it. Each head keeps its
 * largest score so far, and rescales its sums when a block brings a larger one.
 */

/* e to the power of x, for x up to 0. What would be too small for a normal float is 0. */
INLINE Floats NAMED(exponential)(Floats x) {
    const Floats shifted = x * 1.44269504f + ROUNDER, twos = shifted - ROUNDER;
    const Floats rest = (x - twos * 0.693359375f) + twos * 2.12194440e-4f; /* ln 2, in two parts to lose no digits */
    Floats series = rest * (1.0f / 5040) + 1.0f / 720;
    series = ((((series * rest + 1.0f / 120) * rest + 1.0f / 24) * rest + 1.0f / 6) * rest + 0.5f) * rest + 1;
    const Floats power = (Floats)(((Words)shifted + 127) << 23);
    return (Floats)((Ints)((series * rest + 1) * power) & ~(x < -80));
}

/* One head's progress: its query, its largest score, the sum of its weights, and the weighted sum of its values. */
typedef struct {
    Floats query[MAX_HEAD_SIZE / LANES], sums[MAX_HEAD_SIZE / LANES];
    float peak, weight;
} NAMED(Head);

/* Add a block of `count` keys and values to a head's sums. */
INLINE void NAMED(add_block)(Type type, const Attention *job, NAMED(Head) *head, const void **keys, const void **values,
                             size_t count) {
    union {
        Floats vectors[BLOCK_KEYS / LANES];
        float each[BLOCK_KEYS];
    } weights;
    float peak = head->peak;
    for (size_t i = 0; i < count; i++) {
        Floats products = {0};
        for (size_t at = 0; at < job->key.size; at += LANES) {
            products += head->query[at / LANES] * NAMED(load_floats)(keys[i], type, at);
        }
        weights.each[i] = NAMED(total)(products) * job->scale;
        peak = weights.each[i] > peak ? weights.each[i] : peak;
    }
    for (size_t i = count; i % LANES; i++) weights.each[i] = -INFINITY;
    Floats weight = {0};
    for (size_t i = 0; i * LANES < count; i++) {
        weight += weights.vectors[i] = NAMED(exponential)(weights.vectors[i] - peak);
    }
    const float shrink = NAMED(exponential)((Floats){0} + (head->peak - peak))[0];
    head->peak = peak;
    head->weight = head->weight * shrink + NAMED(total)(weight);
    for (size_t at = 0; at < job->value.size; at += LANES) {
        Floats even = head->sums[at / LANES] * shrink, odd = {0}; /* two sums, so that neither waits for the other */
        for (size_t i = 0; i < count; i += 2) {
            even += weights.each[i] * NAMED(load_floats)(values[i], type, at);
            if (i + 1 < count) odd += weights.each[i + 1] * NAMED(load_floats)(values[i + 1], type, at);
        }
        head->sums[at / LANES] = even + odd;
    }
}

INLINE void NAMED(attend_as)(Type type, const Attention *job, size_t row, size_t first, size_t together) {
    const size_t group = first / (job->query.heads / job->key.heads);
    NAMED(Head) heads[MAX_HEADS_TOGETHER];
    for (size_t i = 0; i < together; i++) {
        NAMED(read_floats)(vector_at(&job->query, type, row, first + i, 0), type, job->key.size, (float *)heads[i].query);
        memset(heads[i].sums, 0, job->value.size * sizeof(float));
        heads[i].peak = -FLT_MAX;
        heads[i].weight = 0;
    }
    for (size_t position = 0; position < job->key.length;) {
        const void *keys[BLOCK_KEYS], *values[BLOCK_KEYS];
        size_t count = 0;
        for (; position < job->key.length && count < BLOCK_KEYS; position++) {
            if (job->mask && !job->mask[row * job->mask_stride + position]) continue;
            keys[count] = vector_at(&job->key, type, row, group, position);
            values[count] = vector_at(&job->value, type, row, group, position);
            fetch_all(keys[count], job->key.size * size_of(type));
            fetch_all(values[count], job->value.size * size_of(type));
            count++;
        }
        for (size_t i = 0; i < together; i++) NAMED(add_block)(type, job, &heads[i], keys, values, count);
    }
    for (size_t i = 0; i < together; i++) {
        void *result = vector_at(&job->result, type, row, first + i, 0);
        const float *sums = (const float *)heads[i].sums, share = heads[i].weight == 0 ? 0 : 1 / heads[i].weight;
        for (size_t at = 0; at < job->value.size; at++) store(result, type, at, sums[at] * share);
    }
}

TARGET static void NAMED(attend)(const Attention *job, size_t row, size_t first, size_t together) {
    if (job->type == FLOAT32) {
        NAMED(attend_as)(FLOAT32, job, row, first, together);
    } else {
        NAMED(attend_as)(BFLOAT16, job, row, first, together);
    }
}
