/* What the parts of the extension share. Only module.c knows Python, and it has checked every size that is here. */

#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

typedef enum { FLOAT32, BFLOAT16, INT64 } Type;

static inline size_t size_of(Type type) { return type == BFLOAT16 ? 2 : type == FLOAT32 ? 4 : 8; }

static inline float from_bfloat16(uint16_t half) {
    uint32_t bits = (uint32_t)half << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Round to the nearest bf16, and a tie to the even one, as torch does. */
static inline uint16_t to_bfloat16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return value != value ? 0x7FC0 : (uint16_t)((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

static inline float load(const void *array, Type type, size_t index) {
    return type == BFLOAT16 ? from_bfloat16(((const uint16_t *)array)[index]) : ((const float *)array)[index];
}

static inline void store(void *array, Type type, size_t index, float value) {
    if (type == BFLOAT16) {
        ((uint16_t *)array)[index] = to_bfloat16(value);
    } else {
        ((float *)array)[index] = value;
    }
}

/* Consecutive rows of the input that are multiplied by the same matrix. A plain linear layer has one such group. */
typedef struct {
    size_t first_row, rows, matrix;
} Group;

/* result[row, output] = the sum over inputs of x[row, input] * weight[matrix, output, input], plus bias[output]. */
typedef struct {
    Type type;
    size_t rows, inputs, outputs;
    const void *x, *weight, *bias;
    void *result;
    const Group *groups;
    size_t group_count;
    /* Set by run_matmul: `x` in fp32, in the order that the tiles read it, and how many floats a row of that has. */
    float *packed;
    size_t packed_inputs;
} Matmul;

/* The loops of tiles.h, compiled for one instruction set. */
typedef struct {
    const char *name;
    size_t vector_bytes;
    /* Compute the outputs from `first` up to `end`, for all the rows of one group. */
    void (*multiply)(const Matmul *job, const Group *group, size_t first, size_t end);
} InstructionSet;

/* GOMP_parallel of the OpenMP library that torch has loaded. It runs `work` once on each of torch's threads. */
typedef void (*Parallel)(void (*work)(void *), void *argument, unsigned threads, unsigned flags);

/* Put the instruction sets that this CPU has into `found`, the best first, and return their number. */
#define MAX_INSTRUCTION_SETS 3
size_t find_instruction_sets(const InstructionSet **found);

/* Return false if there is no memory for the copy of `x`. */
bool run_matmul(Matmul *job, const InstructionSet *set, Parallel parallel, unsigned threads);

/* result = x / sqrt(mean(x * x) + eps) * (gain + offset), for each row. All three arrays have the same type. */
typedef struct {
    Type type;
    size_t rows, width;
    const void *x, *gain;
    void *result;
    float eps, offset;
    /* Whether a bf16 row is rounded once before the gain multiplies it, as in LLaMA. */
    bool rounds_twice;
} RmsNorm;

void run_rms_norm(const RmsNorm *job);
