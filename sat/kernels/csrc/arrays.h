/* What the two ways into the kernels share: module.c, for Python, and operators.c, for compiled code.
 *
 * Each reads a tensor into an `Array` in its own way. The checks that arrays fit a kernel are here.
 */

#pragma once

#include "kernels.h"

#define MAX_DIMENSIONS 8

/* A contiguous CPU tensor that is not empty. `rows` is the product of all its sizes but the last, `columns`. */
typedef struct {
    void *data;
    Type type;
    size_t dimensions, sizes[MAX_DIMENSIONS], rows, columns;
} Array;

/* Set by the module's `start` and `choose`. */
extern Parallel parallel;
extern const InstructionSet *chosen_set;

/* Implement sat's operators for the torch that `library`, a handle from dlopen, leads to. False if it is too old. */
bool register_operators(void *library, size_t max_float_rows, size_t max_quantized_rows);

/* Fill in the shape of an array, or return false if no array has such a shape. */
static inline bool set_shape(Array *array, const int64_t *sizes, int64_t dimensions) {
    if (dimensions < 1 || dimensions > MAX_DIMENSIONS) return false;
    array->dimensions = (size_t)dimensions;
    array->rows = array->columns = 1;
    for (int64_t i = 0; i < dimensions; i++) {
        if (sizes[i] < 1) return false;
        array->rows *= array->columns;
        array->sizes[i] = array->columns = (size_t)sizes[i];
    }
    return true;
}

static inline bool is_aligned(const Array *array) {
    return array->data != NULL && (uintptr_t)array->data % size_of(array->type) == 0;
}

/* Return the data of an array that must hold `count` values of `type`, in rows of `columns`, or else NULL. */
static inline const void *values_of(const Array *array, Type type, size_t count, size_t columns) {
    const bool fits = array && array->type == type && array->columns == columns && array->rows * columns == count &&
                      array->dimensions <= (count == columns ? 1 : 2);
    return fits ? array->data : NULL;
}

/* Fill in the scales and offsets of a job whose weight has `rows` rows, or return false if they do not fit. */
static inline bool set_scales(Matmul *job, size_t rows, const Array *scales, const Array *offsets) {
    if (job->weight_type == job->type) return !scales && !offsets;
    if (job->weight_type == INT8) return !offsets && (job->scales = values_of(scales, job->type, rows, rows));
    if (job->weight_type != INT4 || !scales || scales->type != job->type) return false;
    job->scales = scales->data;
    job->blocks = scales->columns;
    const size_t count = rows * job->blocks;
    return scales->rows == rows && job->inputs % (8 * job->blocks) == 0 && count >= MAX_LANES &&
           (job->offsets = values_of(offsets, job->type, count, job->blocks));
}

/* Fill in a job's input and weight, given its number of `matrices`, or return false if the arrays do not fit.
 * `scales` and `offsets` are NULL for a weight that has none. */
static inline bool set_factors(Matmul *job, const Array *x, const Array *weight, const Array *scales,
                               const Array *offsets) {
    job->type = x->type;
    job->weight_type = weight->type;
    job->rows = x->rows;
    job->inputs = x->columns;
    job->outputs = weight->rows / job->matrices;
    job->x = x->data;
    job->weight = weight->data;
    return is_float(x->type) && weight->dimensions == 2 && weight->rows % job->matrices == 0 &&
           weight->columns * (weight->type == INT4 ? 2 : 1) == x->columns &&
           set_scales(job, weight->rows, scales, offsets);
}
