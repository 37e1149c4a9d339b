/* What the parts of the extension share. The kernels know neither Python nor torch, and check no sizes. */

#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* INT4 is torch's uint8, in which a byte holds two weights, the first in its low half. */
typedef enum { FLOAT32, BFLOAT16, INT8, INT4, INT64, TYPES } Type;

static inline bool is_float(Type type) { return type == FLOAT32 || type == BFLOAT16; }
static inline bool is_quantized(Type type) { return type == INT8 || type == INT4; }
static inline size_t size_of(Type type) { return type == INT64 ? 8 : type == FLOAT32 ? 4 : type == BFLOAT16 ? 2 : 1; }
static inline size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }
static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

/* Start to bring memory into the cache. Between two tokens, the weights have pushed everything else out of it. */
static inline void fetch_all(const void *start, size_t bytes) {
    for (size_t at = 0; at < bytes; at += 64) __builtin_prefetch((const char *)start + at, 0, 2);
}

/* The floats in the widest register of any instruction set. */
#define MAX_LANES 16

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

/* How many rows of the weight are read side by side for one row of input. For more rows, half as many are. */
#define STREAMS 8

/* How many registers of the packed input go with one register of the weight. */
static inline size_t planes_of(Type weight_type) { return weight_type == FLOAT32 ? 1 : weight_type == INT4 ? 4 : 2; }

/* Consecutive rows of the input that are multiplied by the same matrix. A plain linear layer has one such group. */
typedef struct {
    size_t first_row, rows, matrix;
} Group;

/* result[row, output] = the sum over inputs of x[row, input] * weight[matrix, output, input], plus bias[output].
 *
 * An INT8 weight is its code times the scale of its row. An INT4 weight is its code times the scale of its block, plus
 * that block's offset. A row has `blocks` of them, each of a multiple of 8 inputs, and there are at least MAX_LANES.
 */
typedef struct {
    /* `type` is that of all the floats. `weight_type` is the same, or a quantized one. */
    Type type, weight_type;
    size_t rows, inputs, outputs, matrices, blocks;
    const void *x, *weight, *scales, *offsets, *bias;
    void *result;
    const Group *groups;
    size_t group_count;

    /* The rest is set by run_matmul. A row of the weight has `row_bytes`, which are read in `steps` of a register. */
    size_t row_bytes, steps;
    /* `x` in the form and order that the tiles read it, with `packed_bytes` for each row. */
    char *packed;
    size_t packed_bytes;
    /* The value of a 1 in each row of `packed`, which holds integers if the weight is quantized. */
    float *units;
    /* For INT4: each row's sum over each block, padded with zeros; and the block that each lane of each step is in. */
    float *block_sums;
    size_t padded_blocks;
    int32_t *lane_blocks;
} Matmul;

typedef struct Attention Attention;

/* The loops of tiles.h and attention.h, compiled for one instruction set. */
typedef struct {
    const char *name;
    size_t vector_bytes;
    /* Fill in one row of `packed`, and of `units` and `block_sums`. `spare` has room for that row as floats. */
    void (*pack)(const Matmul *job, size_t row, float *spare);
    /* Compute the outputs from `first` up to `end`, for all the rows of one group. */
    void (*multiply)(const Matmul *job, const Group *group, size_t first, size_t end);
    /* Attend from `together` heads of one row, from `first` on, which share their keys. */
    void (*attend)(const Attention *job, size_t row, size_t first, size_t together);
} InstructionSet;

/* GOMP_parallel of the OpenMP library that torch has loaded. It runs `work` once on each of torch's threads. */
typedef void (*Parallel)(void (*work)(void *), void *argument, unsigned threads, unsigned flags);

/* Put the instruction sets that this CPU has into `found`, the best first, and return their number. */
#define MAX_INSTRUCTION_SETS 4
size_t find_instruction_sets(const InstructionSet **found);

/* Return false if there is no memory for the copy of `x`. */
bool run_matmul(Matmul *job, const InstructionSet *set, Parallel parallel, unsigned threads);

/* result = x / sqrt(mean(x * x) + eps) * (gain + offset) + bias, for each row. All the arrays have the same type. */
typedef struct {
    Type type;
    size_t rows, width;
    /* `bias` may be NULL. */
    const void *x, *gain, *bias;
    void *result;
    float eps, offset;
    /* Whether a row's mean is subtracted from it first, which makes a LayerNorm of an RMS norm. */
    bool centers;
    /* Whether a bf16 row is rounded once before the gain multiplies it, as in LLaMA. */
    bool rounds_twice;
} Norm;

void run_norm(const Norm *job);
