/* An RMS norm of a few rows in one call, where torch's operators would take five. */

#include <math.h>

#include "kernels.h"

/* Several sums side by side, which the compiler may keep in vectors without changing their order. */
#define SUMS 16

static inline void normalize(Type type, const RmsNorm *job, size_t start) {
    const size_t width = job->width;
    float sums[SUMS] = {0};
    size_t at = 0;
    for (; at + SUMS <= width; at += SUMS) {
        for (size_t i = 0; i < SUMS; i++) {
            const float value = load(job->x, type, start + at + i);
            sums[i] += value * value;
        }
    }
    for (; at < width; at++) {
        const float value = load(job->x, type, start + at);
        sums[at % SUMS] += value * value;
    }
    float total = 0;
    for (size_t i = 0; i < SUMS; i++) total += sums[i];

    const float scale = 1 / sqrtf(total / (float)width + job->eps), offset = job->offset;
    const bool rounds_twice = type == BFLOAT16 && job->rounds_twice;
    for (at = 0; at < width; at++) {
        float value = load(job->x, type, start + at) * scale;
        if (rounds_twice) value = from_bfloat16(to_bfloat16(value));
        store(job->result, type, start + at, value * (load(job->gain, type, at) + offset));
    }
}

void run_rms_norm(const RmsNorm *job) {
    for (size_t row = 0; row < job->rows; row++) {
        if (job->type == FLOAT32) {
            normalize(FLOAT32, job, row * job->width);
        } else {
            normalize(BFLOAT16, job, row * job->width);
        }
    }
}
