/* The jobs that work on attention heads: rotary positions, and the attention of one new token. */

#pragma once

#include "arrays.h"

#define MAX_HEAD_SIZE 512

/* A tensor [batch, heads, length, size]. Each vector is contiguous, and the other strides, in elements, may be any. */
typedef struct {
    void *data;
    size_t batch, heads, length, size, strides[3];
} Heads;

static inline void *vector_at(const Heads *x, Type type, size_t row, size_t head, size_t position) {
    return (char *)x->data + (row * x->strides[0] + head * x->strides[1] + position * x->strides[2]) * size_of(type);
}

/* Rotates the first `pairs` pairs of each vector of a query and a key, by its position times the pair's frequency. */
typedef struct {
    Type type;
    Heads inputs[2], results[2];
    /* [batch, length], with rows that are `position_stride` apart. That is 0 if they all share one. */
    const int64_t *positions;
    size_t position_stride, pairs;
    const float *frequencies;
    /* Multiplies the cosines and the sines. */
    float gain;
    /* Whether element 2i goes with 2i + 1. Otherwise i goes with i + pairs. */
    bool interleaved;
} Rotation;

static inline bool fits_rotation(const Rotation *job, const Array *positions, const Array *frequencies) {
    const Heads *query = &job->inputs[0], *key = &job->inputs[1];
    const bool has_positions = positions->type == INT64 && positions->dimensions == 2 &&
                               positions->columns == query->length &&
                               (positions->rows == 1 || positions->rows == query->batch);
    return has_positions && frequencies->type == FLOAT32 && frequencies->dimensions == 1 &&
           key->batch == query->batch && key->length == query->length &&
           2 * job->pairs <= smaller(smaller(query->size, key->size), MAX_HEAD_SIZE);
}

void run_rotation(const Rotation *job);

/* Attends from one query in each head to the keys of its group. The sizes of all vectors are multiples of MAX_LANES. */
struct Attention {
    Type type;
    Heads query, key, value, result;
    /* NULL, or [batch, keys] with rows that are `mask_stride` apart: whether a key is seen. No other is even read. */
    const uint8_t *mask;
    size_t mask_stride;
    float scale;
};

/* Fill in a job's mask, given as [batch or 1, 1, 1, keys] or NULL. Return false if the tensors do not fit together. */
static inline bool set_attention(Attention *job, const Heads *mask) {
    const Heads *query = &job->query, *key = &job->key, *value = &job->value;
    if (mask) {
        if (mask->heads != 1 || mask->length != 1 || mask->size != key->length) return false;
        if (mask->batch != 1 && mask->batch != query->batch) return false;
        job->mask = mask->data;
        job->mask_stride = mask->batch == 1 ? 0 : mask->strides[0];
    }
    const bool has_whole_vectors = key->size % MAX_LANES == 0 && value->size % MAX_LANES == 0;
    return has_whole_vectors && key->size <= MAX_HEAD_SIZE && value->size <= MAX_HEAD_SIZE && query->length == 1 &&
           query->size == key->size && query->heads % key->heads == 0 && key->batch == query->batch &&
           value->batch == key->batch && value->heads == key->heads && value->length == key->length;
}

/* How many query heads can read their group's keys together. */
#define MAX_HEADS_TOGETHER 8

void run_attention(const Attention *job, const InstructionSet *set, Parallel parallel, unsigned threads);
