/* Multiplies a few rows by a weight, or each group of them by its own, at the speed at which memory can be read.
 *
 * The weight is read in place and once. A core reads memory fastest from several places at a time, so each chunk of the
 * weight is cut into streams that lie apart. The threads take chunks as they become free.
 */

#include <stdatomic.h>
#include <stdlib.h>

#include "kernels.h"

/* How many rows of the weight are read side by side for one row of input. For more rows, half as many are. */
#define STREAMS 8
#define PREFETCH_BYTES 1024
#define CHUNK_BYTES (256 * 1024)
/* For less of the weight than this, waking the other threads costs more than it saves. */
#define MIN_PARALLEL_BYTES (64 * 1024)

/* Where a tile starts, and what it fetches meanwhile. */
typedef struct {
    const char *weights;
    size_t row, output, gap;
    uintptr_t prefetch; /* Not a pointer, since it may run past the end of the weight. */
    size_t prefetch_step;
} Tile;

typedef float Quad __attribute__((vector_size(16)));

#define UNROLLED _Pragma("GCC unroll 8")
#define JOIN(name, set) name##_##set
#define JOIN_VALUES(name, set) JOIN(name, set)
#define NAMED(name) JOIN_VALUES(name, SET)
#define QUOTE(name) #name
#define QUOTED(name) QUOTE(name)

/* The compiler turns these vectors into NEON on Arm, and into SSE on an x86 without AVX2. */
#define SET portable
#define TARGET
#define VECTOR_BYTES 16
#define TILE_ROWS 2
#include "tiles.h"

#ifdef __x86_64__
#define SET avx2
#define TARGET __attribute__((target("avx2,fma")))
#define VECTOR_BYTES 32
#define TILE_ROWS 2
#include "tiles.h"

#define SET avx512
#define TARGET __attribute__((target("avx512f,avx512vl,avx2,fma")))
#define VECTOR_BYTES 64
#define TILE_ROWS 4
#include "tiles.h"
#endif

size_t find_instruction_sets(const InstructionSet **found) {
    size_t count = 0;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl")) found[count++] = &set_avx512;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found[count++] = &set_avx2;
#endif
    found[count++] = &set_portable;
    return count;
}

static size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

/* Copy one row of the input as floats. For bf16, each `step` columns have the even ones first, and then the odd. */
static void pack_row(const Matmul *job, size_t row, size_t step) {
    float *packed = job->packed + row * job->packed_inputs;
    memset(packed + job->packed_inputs - step, 0, step * sizeof(float));
    if (job->type == FLOAT32) {
        memcpy(packed, (const float *)job->x + row * job->inputs, job->inputs * sizeof(float));
        return;
    }
    const uint16_t *x = (const uint16_t *)job->x + row * job->inputs;
    for (size_t start = 0; start < job->inputs; start += step) {
        const size_t count = job->inputs - start < step ? job->inputs - start : step;
        for (size_t i = 0; i < (count + 1) / 2; i++) packed[start + i] = from_bfloat16(x[start + 2 * i]);
        for (size_t i = 0; i < count / 2; i++) packed[start + step / 2 + i] = from_bfloat16(x[start + 2 * i + 1]);
    }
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
        queue->set->multiply(job, group, first, end < job->outputs ? end : job->outputs);
    }
}

bool run_matmul(Matmul *job, const InstructionSet *set, Parallel parallel, unsigned threads) {
    const size_t step = set->vector_bytes / size_of(job->type);
    job->packed_inputs = round_up(job->inputs, step);
    void *memory;
    if (posix_memalign(&memory, 64, job->rows * job->packed_inputs * sizeof(float))) return false;
    job->packed = memory;
    for (size_t row = 0; row < job->rows; row++) pack_row(job, row, step);

    const size_t matrix_bytes = job->outputs * job->inputs * size_of(job->type);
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
