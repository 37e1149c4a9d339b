/* The inner loops of the matmul.
 *
 * A tile multiplies a few rows of the weight by a few rows of the input. Each dot product has one accumulator, and is
 * summed in the same order in every tile. So a row's result depends neither on the other rows nor on the threads.
 *
 * Narrow weights are widened where they lie, by shifts and masks. One register of them then gives several "planes":
 * with two, the even columns and the odd ones. The input is packed in the same order.
 */

/* Copy a row of the input for the tiles. Against a quantized weight, round it to 16-bit integers with one scale. */
INLINE void NAMED(pack_as)(Type type, const Matmul *job, size_t row, float *restrict x) {
    const size_t inputs = job->inputs, planes = planes_of(type), width = is_quantized(type) ? 2 * LANES : LANES;
    const size_t padded = job->steps * planes * width;
    NAMED(read_floats)((const char *)job->x + row * inputs * size_of(job->type), job->type, inputs, x);
    memset(x + inputs, 0, (padded - inputs) * sizeof(float));
    job->units[row] = 1;
    if (is_quantized(type)) {
        uint32_t bits = SMALLEST_PEAK; /* Sizes compare as their bits do, and NaN is then the largest. */
        for (size_t i = 0; i < padded; i++) bits = size_bits(x[i]) > bits ? size_bits(x[i]) : bits;
        float peak;
        memcpy(&peak, &bits, sizeof peak);
        job->units[row] = isfinite(peak) ? peak / INT16_MAX : NAN;
        if (!isfinite(peak)) memset(x, 0, padded * sizeof(float));
        const float scale = isfinite(peak) ? INT16_MAX / peak : 0;
        for (size_t i = 0; i < padded; i++) x[i] = (x[i] * scale + ROUNDER) - ROUNDER;
    }
    if (type == INT4) {
        float *sums = job->block_sums + row * job->padded_blocks;
        const size_t size = inputs / job->blocks;
        for (size_t block = 0; block < job->padded_blocks; block++) {
            sums[block] = block < job->blocks ? NAMED(sum)(x + block * size, size) : 0;
        }
    }
    void *restrict packed = job->packed + row * job->packed_bytes;
    for (size_t start = 0; start < padded; start += planes * width) {
        for (size_t i = 0; i < width; i++) {
            UNROLLED for (size_t plane = 0; plane < planes; plane++) {
                const float value = x[start + i * planes + plane];
                if (is_quantized(type)) {
                    ((int16_t *)packed)[start + plane * width + i] = (int16_t)value;
                } else {
                    ((float *)packed)[start + plane * width + i] = value;
                }
            }
        }
    }
}

/* Read the scales or offsets from `first` on, and give lane i the one at `first + places[i]`. */
INLINE Floats NAMED(by_lane)(const Matmul *job, const void *values, size_t first, Ints places) {
    const size_t start = smaller(first, job->matrices * job->outputs * job->blocks - LANES);
    return PERMUTE(NAMED(load_floats)(values, job->type, start), places + (int32_t)(first - start));
}

/* Add the products of the register at `step` of the weight's row `number` with the same columns of `rows` rows of `x`.
 * The sums of INT8 are integers, which only borrow the type of the others. */
INLINE void NAMED(accumulate)(Type type, int rows, const Matmul *job, Words weights, size_t number, size_t step,
                              const char *x, Floats *sums) {
    Floats scales = {0};
    if (type == INT4) {
        const int32_t *blocks = job->lane_blocks + step * LANES;
        scales = NAMED(by_lane)(job, job->scales, number * job->blocks + blocks[0], *(const Ints *)blocks - blocks[0]);
    }
    UNROLLED for (int row = 0; row < rows; row++) {
        const void *planes = x + row * job->packed_bytes + step * planes_of(type) * VECTOR_BYTES;
        const Floats *floats = planes;
        const Shorts *shorts = planes;
        if (type == FLOAT32) {
            sums[row] += (Floats)weights * floats[0];
        } else if (type == BFLOAT16) { /* A bf16 is the upper half of a float. */
            sums[row] += (Floats)(weights << 16) * floats[0];
            sums[row] += (Floats)(weights & 0xFFFF0000u) * floats[1];
        } else if (type == INT8) {
            const Ints even = ADD_PRODUCTS((Ints)sums[row], (Shorts)((Halves)weights << 8) >> 8, shorts[0]);
            sums[row] = (Floats)ADD_PRODUCTS(even, (Shorts)weights >> 8, shorts[1]);
        } else {
            Ints dots = {0};
            UNROLLED for (int plane = 0; plane < 4; plane++) {
                dots = ADD_PRODUCTS(dots, (Shorts)(((Halves)weights >> 4 * plane) & 15), shorts[plane]);
            }
            sums[row] += __builtin_convertvector(dots, Floats) * scales;
        }
    }
}

/* Add what the offsets of an INT4 weight contribute to a tile. */
INLINE void NAMED(add_offsets)(int count, int rows, const Matmul *job, const Tile *tile, Floats sums[][TILE_ROWS]) {
    for (size_t block = 0; block < job->blocks; block += LANES) {
        Ints places = NAMED(lane_numbers)();
        places &= places < (int32_t)smaller(job->blocks - block, LANES);
        UNROLLED for (int i = 0; i < count; i++) {
            const size_t first = (tile->number + i * tile->gap) * job->blocks + block;
            const Floats offsets = NAMED(by_lane)(job, job->offsets, first, places);
            const uintptr_t ahead = first * size_of(job->type) + prefetch_bytes(count) / 4;
            fetch(count, (uintptr_t)job->scales + ahead);
            fetch(count, (uintptr_t)job->offsets + ahead);
            UNROLLED for (int row = 0; row < rows; row++) {
                const float *inputs = job->block_sums + (tile->row + row) * job->padded_blocks + block;
                sums[i][row] += offsets * *(const Floats *)inputs;
            }
        }
    }
}

/* Scale a tile's `totals` [count, rows], add the bias, and store them. */
TARGET static __attribute__((noinline)) void NAMED(write_tile)(int count, int rows, const Matmul *job, const Tile *tile,
                                                               const float *totals) {
    const Type type = job->type;
    for (int i = 0; i < count; i++) {
        const size_t output = tile->output + i * tile->gap;
        const float scale = job->weight_type == INT8 ? load(job->scales, type, tile->number + i * tile->gap) : 1;
        const float bias = job->bias ? load(job->bias, type, output) : 0;
        for (size_t row = tile->row; row < tile->row + rows; row++) {
            store(job->result, type, row * job->outputs + output, *totals++ * job->units[row] * scale + bias);
        }
    }
}

/* Compute `count` outputs, which are `gap` apart, for `rows` rows. */
INLINE void NAMED(tile)(Type type, int count, int rows, const Matmul *job, const Tile *tile) {
    const size_t row_bytes = job->row_bytes, gap_bytes = tile->gap * row_bytes;
    const char *x = job->packed + tile->row * job->packed_bytes;
    const char *first = (const char *)job->weight + tile->number * row_bytes;

    /* A row may end within a register, where the packed input has zeros. Integers can then be read on into the next
     * row, if there is one. Floats are copied, since infinity times zero is NaN. */
    const size_t reach = (tile->number + (count - 1) * tile->gap) * row_bytes + job->steps * VECTOR_BYTES;
    const bool reads_on = is_quantized(type) && reach <= job->matrices * job->outputs * row_bytes;
    const size_t steps_in_place = reads_on ? job->steps : row_bytes / VECTOR_BYTES;
    char ends[STREAMS][VECTOR_BYTES];
    if (steps_in_place < job->steps) copy_ends(ends[0], VECTOR_BYTES, first, gap_bytes, count, row_bytes);

    uintptr_t ahead = tile->prefetch;
    float totals[STREAMS * TILE_ROWS];
    for (size_t step = 0; step < job->steps;) {
        const size_t start = step, end = type == INT8 ? smaller(step + MAX_INT8_STEPS, job->steps) : job->steps;
        Floats sums[STREAMS][TILE_ROWS];
        UNROLLED for (int i = 0; i < count; i++) {
            UNROLLED for (int row = 0; row < rows; row++) sums[i][row] = (Floats){0};
        }
        if (type == INT4) NAMED(add_offsets)(count, rows, job, tile, sums);
        for (; step < end; step++, ahead += tile->prefetch_step) {
            const char *at = step < steps_in_place ? first + step * VECTOR_BYTES : ends[0];
            const size_t stride = step < steps_in_place ? gap_bytes : VECTOR_BYTES;
            UNROLLED for (int i = 0; i < count; i++) {
                Words weights;
                memcpy(&weights, at + i * stride, VECTOR_BYTES);
                fetch(count, ahead + i * gap_bytes);
                NAMED(accumulate)(type, rows, job, weights, tile->number + i * tile->gap, step, x, sums[i]);
            }
        }
        UNROLLED for (int i = 0; i < count; i++) {
            UNROLLED for (int row = 0; row < rows; row++) {
                const Floats sum = type == INT8 ? __builtin_convertvector((Ints)sums[i][row], Floats) : sums[i][row];
                totals[i * rows + row] = NAMED(total)(sum) + (start ? totals[i * rows + row] : 0);
            }
        }
    }
    NAMED(write_tile)(count, rows, job, tile, totals);
}

/* Compute the outputs `output`, `output + gap` and so on, one for each stream, for all of a group's rows. */
INLINE void NAMED(streams)(Type type, int count, const Matmul *job, const Group *group, size_t output, size_t gap) {
    const size_t passes = (group->rows + TILE_ROWS - 1) / TILE_ROWS, end = group->first_row + group->rows;
    Tile tile = {group->matrix * job->outputs + output, group->first_row, output, gap, 0, VECTOR_BYTES / passes};
    /* Only the first pass over these weights would wait for memory. So each pass fetches a share of the next. */
    tile.prefetch = (uintptr_t)job->weight + tile.number * job->row_bytes;
    tile.prefetch += passes == 1 ? prefetch_bytes(count) : job->row_bytes;
    if (count == STREAMS) return NAMED(tile)(type, STREAMS, 1, job, &tile);
    if (count == FEW_STREAMS) return NAMED(tile)(type, FEW_STREAMS, 1, job, &tile);
    /* There are few shapes of tile, to keep the build quick. So the last may repeat a row of the one before it. */
    while (tile.row < end) {
        const size_t rows = group->rows >= TILE_ROWS && end - tile.row > 2 ? TILE_ROWS : 2;
        tile.row = smaller(tile.row, end - rows);
        if (rows == TILE_ROWS) {
            NAMED(tile)(type, STREAMS / 2, TILE_ROWS, job, &tile);
        } else {
            NAMED(tile)(type, STREAMS / 2, 2, job, &tile);
        }
        tile.row += rows;
        tile.prefetch += tile.prefetch_step * job->steps;
    }
}

INLINE void NAMED(multiply_as)(Type type, const Matmul *job, const Group *group, size_t first, size_t end) {
    const bool takes_few = LANES == MAX_LANES && type != INT4 && is_amd(); /* INT4 waits for arithmetic, not memory */
    const int count = group->rows > 1 ? STREAMS / 2 : takes_few ? FEW_STREAMS : STREAMS;
    const size_t gap = (end - first) / count;
    for (size_t i = 0; i < gap + (end - first) % count; i++) {
        /* For an output that is left over, all the streams read the same weights. */
        NAMED(streams)(type, count, job, group, first + (i < gap ? i : (count - 1) * gap + i), i < gap ? gap : 0);
    }
}

TARGET static void NAMED(pack)(const Matmul *job, size_t row, float *spare) {
    FOR_WEIGHT_TYPE(job->weight_type, NAMED(pack_as), job, row, spare);
}

TARGET static void NAMED(multiply)(const Matmul *job, const Group *group, size_t first, size_t end) {
    FOR_WEIGHT_TYPE(job->weight_type, NAMED(multiply_as), job, group, first, end);
}
