/* A LayerNorm or an RMS norm of a few rows in one quick call. */

#include <math.h>

#include "kernels.h"

/* Several sums side by side, which the compiler may keep in vectors without changing their order. */
#define SUMS 16
#define INLINE static inline __attribute__((always_inline))

/* Return the mean of a row less `center`, or of its squares. */
INLINE float mean_of(Type type, const void *x, size_t width, float center, bool squares) {
    float sums[SUMS] = {0}, total = 0;
    size_t at = 0;
    for (; at + SUMS <= width; at += SUMS) {
        for (size_t i = 0; i < SUMS; i++) {
            const float value = load(x, type, at + i) - center;
            sums[i] += squares ? value * value : value;
        }
    }
    for (; at < width; at++) {
        const float value = load(x, type, at) - center;
        total += squares ? value * value : value;
    }
    for (size_t i = 0; i < SUMS; i++) total += sums[i];
    return total / (float)width;
}

INLINE void normalize(Type type, const Norm job, const void *x, void *restrict result) {
    const float center = job.centers ? mean_of(type, x, job.width, 0, false) : 0;
    const float scale = 1 / sqrtf(mean_of(type, x, job.width, center, true) + job.eps);
    for (size_t at = 0; at < job.width; at++) {
        float value = (load(x, type, at) - center) * scale;
        if (type == BFLOAT16 && job.rounds_twice) value = from_bfloat16(to_bfloat16(value));
        value *= load(job.gain, type, at) + job.offset;
        store(result, type, at, job.bias ? value + load(job.bias, type, at) : value);
    }
}

void run_norm(const Norm *job) {
    fetch_all(job->gain, job->width * size_of(job->type));
    if (job->bias) fetch_all(job->bias, job->width * size_of(job->type));
    for (size_t row = 0; row < job->rows; row++) {
        const size_t start = row * job->width * size_of(job->type);
        if (job->type == FLOAT32) {
            normalize(FLOAT32, *job, (const char *)job->x + start, (char *)job->result + start);
        } else {
            normalize(BFLOAT16, *job, (const char *)job->x + start, (char *)job->result + start);
        }
    }
}
