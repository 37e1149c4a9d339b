/* One instruction set's vectors, and the kernels compiled with them. sets.c includes this once for each, after defining
 *
 *   SET                         the set's name, which ends the name of everything here
 *   TARGET                      the attribute that lets the compiler use the set
 *   VECTOR_BYTES                the size of a register
 *   TILE_ROWS                   how many rows of the input fit into the registers beside four rows of the weight
 *   ADD_PRODUCTS(sums, a, b)    multiplies 16-bit integers, and adds each two neighbouring products to a 32-bit sum
 *   PERMUTE(values, places)     gives lane i the float `values[places[i]]`
 */

#define LANES (VECTOR_BYTES / 4)
#define INLINE TARGET static inline __attribute__((always_inline))

typedef float NAMED(Floats) __attribute__((vector_size(VECTOR_BYTES), may_alias));
typedef int32_t NAMED(Ints) __attribute__((vector_size(VECTOR_BYTES), may_alias));
typedef uint32_t NAMED(Words) __attribute__((vector_size(VECTOR_BYTES)));
typedef int16_t NAMED(Shorts) __attribute__((vector_size(VECTOR_BYTES), may_alias));
typedef uint16_t NAMED(Halves) __attribute__((vector_size(VECTOR_BYTES)));
#define Floats NAMED(Floats)
#define Ints NAMED(Ints)
#define Words NAMED(Words)
#define Shorts NAMED(Shorts)
#define Halves NAMED(Halves)

/* Add up the lanes, by halves. */
INLINE float NAMED(total)(Floats vector) {
    Quad quads[LANES / 4];
    memcpy(quads, &vector, sizeof vector);
    UNROLLED for (int half = LANES / 8; half > 0; half /= 2) {
        UNROLLED for (int i = 0; i < half; i++) quads[i] += quads[i + half];
    }
    return (quads[0][0] + quads[0][2]) + (quads[0][1] + quads[0][3]);
}

INLINE Ints NAMED(lane_numbers)(void) {
    static const int32_t all[MAX_LANES] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    Ints numbers;
    memcpy(&numbers, all, sizeof numbers);
    return numbers;
}

/* Read a register of floats from an array of fp32 or bf16, from `index` on. */
INLINE Floats NAMED(load_floats)(const void *array, Type type, size_t index) {
    if (type == BFLOAT16) {
        uint16_t halves __attribute__((vector_size(VECTOR_BYTES / 2)));
        memcpy(&halves, (const uint16_t *)array + index, sizeof halves);
        return (Floats)(__builtin_convertvector(halves, Words) << 16);
    }
    Floats floats;
    memcpy(&floats, (const float *)array + index, sizeof floats);
    return floats;
}

INLINE void NAMED(read_floats)(const void *array, Type type, size_t count, float *restrict floats) {
    if (type == FLOAT32) {
        memcpy(floats, array, count * sizeof(float));
    } else {
        for (size_t i = 0; i < count; i++) floats[i] = load(array, BFLOAT16, i);
    }
}

INLINE float NAMED(sum)(const float *values, size_t count) {
    Floats sums = {0};
    size_t at = 0;
    for (; at + LANES <= count; at += LANES) sums += NAMED(load_floats)(values, FLOAT32, at);
    float total = NAMED(total)(sums);
    for (; at < count; at++) total += values[at];
    return total;
}

#include "attention.h"
#include "tiles.h"

static const InstructionSet NAMED(set) = {QUOTED(SET), VECTOR_BYTES, NAMED(pack), NAMED(multiply), NAMED(attend)};

#undef Floats
#undef Ints
#undef Words
#undef Shorts
#undef Halves
#undef INLINE
#undef LANES
#undef SET
#undef TARGET
#undef VECTOR_BYTES
#undef TILE_ROWS
#undef ADD_PRODUCTS
#undef PERMUTE
