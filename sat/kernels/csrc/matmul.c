/* Multiplies a few rows by a weight, or each group of them by its own, at the speed at which memory can be read.
 *
 * The weight is read in place and once. A core reads memory fastest from several places at a time, so each chunk of the
 * weight is cut into streams that lie apart. The threads take chunks as they become free.
 */

#include <stdatomic.h>
#include <stdlib.h>

#include "kernels.h"

#define CHUNK_BYTES (256 * 1024)
/* For less of the weight than this, waking the other threads costs more than it saves. */
#define MIN_PARALLEL_BYTES (64 * 1024)

/* Fill in the job's packed input and what goes with it. Return the memory of all that, or NULL if there is none. */
static void *pack(Matmul *job, const InstructionSet *set) {
    const bool has_blocks = job->weight_type == INT4;
    job->row_bytes = has_blocks ? job->inputs / 2 : job->inputs * size_of(job->weight_type);
    job->steps = (job->row_bytes + set->vector_bytes - 1) / set->vector_bytes;
    job->packed_bytes = job->steps * planes_of(job->weight_type) * set->vector_bytes;
    job->padded_blocks = has_blocks ? round_up(job->blocks, MAX_LANES) : 0;
    const size_t lanes = has_blocks ? job->steps * set->vector_bytes / 4 : 0;
    const size_t numbers = job->rows * job->padded_blocks + lanes + job->rows + job->packed_bytes / 2;
    void *memory;
    if (posix_memalign(&memory, 64, job->rows * job->packed_bytes + 4 * numbers)) return NULL;
    job->packed = memory;
    job->block_sums = (float *)(job->packed + job->rows * job->packed_bytes);
    job->lane_blocks = (int32_t *)(job->block_sums + job->rows * job->padded_blocks);
    float *spare = (float *)(job->lane_blocks + lanes);
    job->units = spare + job->packed_bytes / 2;

    /* A lane has 8 weights. The lanes past the end of the row count as the last block's. */
    for (size_t block = 0, lane = 0; lane < lanes; block++) {
        const size_t end = block + 1 < job->blocks ? lane + job->inputs / job->blocks / 8 : lanes;
        while (lane < end) job->lane_blocks[lane++] = (int32_t)block;
    }
    for (size_t row = 0; row < job->rows; row++) set->pack(job, row, spare);
    return memory;
}

/* The chunks of all the groups, numbered in order. Each has `chunk_outputs` outputs, but for the last of a group. */
typedef struct {
    const Matmul *job;
    const InstructionSet *set;
    size_t chunk_outputs, chunks_in_group;
    atomic_size_t next;
} Queue;

static void work(void *argument) {
    Queue *queue = argument;
    const Matmul *job = queue->job;
    for (;;) {
        const size_t chunk = atomic_fetch_add_explicit(&queue->next, 1, memory_order_relaxed);
        if (chunk >= job->group_count * queue->chunks_in_group) return;
        const size_t first = chunk % queue->chunks_in_group * queue->chunk_outputs, end = first + queue->chunk_outputs;
        const Group *group = &job->groups[chunk / queue->chunks_in_group];
        queue->set->multiply(job, group, first, smaller(end, job->outputs));
    }
}

bool run_matmul(Matmul *job, const InstructionSet *set, Parallel parallel, unsigned threads) {
    void *memory = pack(job, set);
    if (!memory) return false;
    const size_t matrix_bytes = job->outputs * job->row_bytes;
    if (matrix_bytes * job->group_count < MIN_PARALLEL_BYTES) threads = 1;
    size_t chunks = (matrix_bytes + CHUNK_BYTES - 1) / CHUNK_BYTES;
    if (job->group_count < threads) chunks = round_up(chunks, threads);
    Queue queue = {job, set, round_up((job->outputs + chunks - 1) / chunks, STREAMS), 0, 0};
    queue.chunks_in_group = (job->outputs + queue.chunk_outputs - 1) / queue.chunk_outputs;
    if (threads > 1) {
        parallel(work, &queue, threads, 0);
    } else {
        work(&queue);
    }
    free(memory);
    return true;
}
