/* The inner loops of the matmul. matmul.c includes this file once for each instruction set, after defining
 *
 *   SET            the set's name, which ends the name of everything here
 *   TARGET         the attribute that lets the compiler use the set
 *   VECTOR_BYTES   the size of a register
 *   TILE_ROWS      how many rows of the input fit into the registers beside four rows of the weight
 *
 * A tile multiplies a few rows of the weight by a few rows of the input. Each dot product has one accumulator, and is
 * summed in the same order in every tile. So a row's result depends neither on the other rows nor on the threads.
 */

#define LANES (VECTOR_BYTES / 4)
#define INLINE TARGET static inline __attribute__((always_inline))

typedef float NAMED(Floats) __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t NAMED(Words) __attribute__((vector_size(VECTOR_BYTES)));
#define Floats NAMED(Floats)
#define Words NAMED(Words)

/* Add up the lanes, by halves. */
INLINE float NAMED(total)(Floats vector) {
    Quad quads[LANES / 4];
    memcpy(quads, &vector, sizeof vector);
    UNROLLED for (int half = LANES / 8; half > 0; half /= 2) {
        UNROLLED for (int i = 0; i < half; i++) quads[i] += quads[i + half];
    }
    return (quads[0][0] + quads[0][2]) + (quads[0][1] + quads[0][3]);
}

/* Add the products of one register's worth of a weight's row with the same columns of `rows` rows of the input. */
INLINE void NAMED(accumulate)(Type type, int rows, Words weights, const float *x, size_t x_stride, Floats *sums) {
    UNROLLED for (int row = 0; row < rows; row++) {
        const Floats *values = (const Floats *)(x + row * x_stride);
        if (type == FLOAT32) {
            sums[row] += (Floats)weights * values[0];
        } else { /* A word holds two weights, and a bf16 is the upper half of a float. */
            sums[row] += (Floats)(weights << 16) * values[0];
            sums[row] += (Floats)(weights & 0xFFFF0000u) * values[1];
        }
    }
}

/* Compute `count` outputs, which are `gap` apart, for `rows` rows. */
INLINE void NAMED(tile)(Type type, int count, int rows, const Matmul *job, const Tile *tile) {
    const size_t row_bytes = job->inputs * size_of(type), gap_bytes = tile->gap * row_bytes;
    const float *x = job->packed + tile->row * job->packed_inputs;
    Floats sums[STREAMS][TILE_ROWS];
    UNROLLED for (int i = 0; i < count; i++) {
        UNROLLED for (int row = 0; row < rows; row++) sums[i][row] = (Floats){0};
    }
    size_t at = 0;
    uintptr_t ahead = tile->prefetch;
    for (; at + VECTOR_BYTES <= row_bytes; at += VECTOR_BYTES, x += VECTOR_BYTES / size_of(type)) {
        UNROLLED for (int i = 0; i < count; i++) {
            Words weights;
            memcpy(&weights, tile->weights + i * gap_bytes + at, VECTOR_BYTES);
            __builtin_prefetch((const void *)(ahead + i * gap_bytes), 0, 2);
            NAMED(accumulate)(type, rows, weights, x, job->packed_inputs, sums[i]);
        }
        ahead += tile->prefetch_step;
    }
    if (at < row_bytes) { /* The packed input is padded with zeros, and the weights get theirs here. */
        UNROLLED for (int i = 0; i < count; i++) {
            Words weights = {0};
            memcpy(&weights, tile->weights + i * gap_bytes + at, row_bytes - at);
            NAMED(accumulate)(type, rows, weights, x, job->packed_inputs, sums[i]);
        }
    }
    UNROLLED for (int i = 0; i < count; i++) {
        const size_t output = tile->output + i * tile->gap;
        const float bias = job->bias ? load(job->bias, type, output) : 0;
        UNROLLED for (int row = 0; row < rows; row++) {
            store(job->result, type, (tile->row + row) * job->outputs + output, NAMED(total)(sums[i][row]) + bias);
        }
    }
}

/* Compute `count` * `gap` outputs from `first` on, for all of a group's rows, reading `count` streams of weights. */
INLINE void NAMED(streams)(Type type, int count, const Matmul *job, const Group *group, size_t first, size_t gap) {
    const size_t row_bytes = job->inputs * size_of(type), passes = (group->rows + TILE_ROWS - 1) / TILE_ROWS;
    const char *matrix = (const char *)job->weight + group->matrix * job->outputs * row_bytes;
    for (size_t output = first; output < first + gap; output++) {
        Tile tile = {matrix + output * row_bytes, group->first_row, output, gap, 0, VECTOR_BYTES / passes};
        /* Only the first pass over these weights would wait for memory. So each pass fetches a share of the next. */
        tile.prefetch = (uintptr_t)tile.weights + (passes == 1 ? PREFETCH_BYTES : row_bytes);
        for (size_t left = group->rows; left > 0;) {
            const size_t rows = left < TILE_ROWS ? left : TILE_ROWS;
            if (count == STREAMS || rows == 1) {
                NAMED(tile)(type, count, 1, job, &tile);
#if TILE_ROWS == 4
            } else if (rows == 2) {
                NAMED(tile)(type, count, 2, job, &tile);
            } else if (rows == 3) {
                NAMED(tile)(type, count, 3, job, &tile);
#endif
            } else {
                NAMED(tile)(type, count, TILE_ROWS, job, &tile);
            }
            left -= rows;
            tile.row += rows;
            tile.prefetch += row_bytes / passes;
        }
    }
}

INLINE void NAMED(multiply_as)(Type type, const Matmul *job, const Group *group, size_t first, size_t end) {
    const size_t count = group->rows == 1 ? STREAMS : STREAMS / 2, gap = (end - first) / count;
    if (group->rows == 1) {
        NAMED(streams)(type, STREAMS, job, group, first, gap);
    } else {
        NAMED(streams)(type, STREAMS / 2, job, group, first, gap);
    }
    first += count * gap;
    NAMED(streams)(type, 1, job, group, first, end - first);
}

TARGET static void NAMED(multiply)(const Matmul *job, const Group *group, size_t first, size_t end) {
    if (job->type == FLOAT32) {
        NAMED(multiply_as)(FLOAT32, job, group, first, end);
    } else {
        NAMED(multiply_as)(BFLOAT16, job, group, first, end);
    }
}

static const InstructionSet NAMED(set) = {QUOTED(SET), VECTOR_BYTES, NAMED(multiply)};

#undef Floats
#undef Words
#undef INLINE
#undef LANES
#undef SET
#undef TARGET
#undef VECTOR_BYTES
#undef TILE_ROWS
