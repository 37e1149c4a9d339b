/* Rotary positions in one call, where torch's operators would take sixteen, and the threads of one token's attention. */

#include <math.h>
#include <stdatomic.h>

#include "heads.h"

/* Round as torch does after each operation in bf16, so that a step has the same keys as a longer pass. */
static inline float rounded(Type type, float value) {
    return type == BFLOAT16 ? from_bfloat16(to_bfloat16(value)) : value;
}

static inline __attribute__((always_inline)) void rotate(Type type, bool interleaved, size_t pairs, const float *cos,
                                                         const float *sin, const void *x, void *restrict result) {
    for (size_t i = 0; i < pairs; i++) {
        const size_t first = interleaved ? 2 * i : i, second = interleaved ? 2 * i + 1 : i + pairs;
        const float a = load(x, type, first), b = load(x, type, second);
        store(result, type, first, rounded(type, a * cos[i]) - rounded(type, b * sin[i]));
        store(result, type, second, rounded(type, b * cos[i]) + rounded(type, a * sin[i]));
    }
}

static void rotate_position(const Rotation *job, size_t row, size_t position) {
    const Type type = job->type;
    const size_t pairs = job->pairs, rotated_bytes = 2 * pairs * size_of(type);
    float cos[MAX_HEAD_SIZE / 2], sin[MAX_HEAD_SIZE / 2];
    for (size_t i = 0; i < pairs; i++) {
        const float angle = (float)job->positions[row * job->position_stride + position] * job->frequencies[i];
        cos[i] = rounded(type, cosf(angle) * job->gain);
        sin[i] = rounded(type, sinf(angle) * job->gain);
    }
    for (size_t which = 0; which < 2; which++) {
        const Heads *input = &job->inputs[which];
        for (size_t head = 0; head < input->heads; head++) {
            const char *x = vector_at(input, type, row, head, position);
            char *result = vector_at(&job->results[which], type, row, head, position);
            if (job->interleaved) {
                rotate(type, true, pairs, cos, sin, x, result);
            } else if (type == FLOAT32) {
                rotate(FLOAT32, false, pairs, cos, sin, x, result);
            } else {
                rotate(BFLOAT16, false, pairs, cos, sin, x, result);
            }
            memcpy(result + rotated_bytes, x + rotated_bytes, input->size * size_of(type) - rotated_bytes);
        }
    }
}

void run_rotation(const Rotation *job) {
    for (size_t row = 0; row < job->inputs[0].batch; row++) {
        for (size_t position = 0; position < job->inputs[0].length; position++) rotate_position(job, row, position);
    }
}

/* For fewer multiplications than this, waking the other threads costs more than it saves. */
#define MIN_PARALLEL_PRODUCTS (32 * 1024)

/* The query heads of all the rows, which the threads take `together` at a time. */
typedef struct {
    const Attention *job;
    const InstructionSet *set;
    size_t together;
    atomic_size_t next;
} Queue;

static void work(void *argument) {
    Queue *queue = argument;
    const Heads *query = &queue->job->query;
    for (;;) {
        const size_t first = atomic_fetch_add_explicit(&queue->next, queue->together, memory_order_relaxed);
        if (first >= query->batch * query->heads) return;
        queue->set->attend(queue->job, first / query->heads, first % query->heads, queue->together);
    }
}

void run_attention(const Attention *job, const InstructionSet *set, Parallel parallel, unsigned threads) {
    const size_t heads = job->query.batch * job->query.heads, group = job->query.heads / job->key.heads;
    if (heads * job->key.length * job->key.size < MIN_PARALLEL_PRODUCTS) threads = 1;
    size_t together = smaller(group, MAX_HEADS_TOGETHER);
    while (together > 1 && (group % together || heads / together < threads)) together--;
    Queue queue = {job, set, together, 0};
    if (threads > 1) {
        parallel(work, &queue, threads, 0);
    } else {
        work(&queue);
    }
}
