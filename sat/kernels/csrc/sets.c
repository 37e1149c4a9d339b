/* Compiles the vector loops once for each instruction set, and finds the sets that this CPU has. */

#include <float.h>
#include <math.h>

#include "heads.h"

/* A Xeon reads fastest in many STREAMS. A Zen with AVX-512 does so in few, and if told not to cache what it reads. */
#define FEW_STREAMS 2
/* A step adds four products of at most 128 * 32767 to a 32-bit sum, which has room for this many steps. */
#define MAX_INT8_STEPS 128
/* How many keys attention scores before it adds up their values. */
#define BLOCK_KEYS 64
/* The bits of 1e-30. Dividing by a smaller peak would overflow. */
#define SMALLEST_PEAK 0x0DA24260u
/* Adding this to a float of under 2^22 pushes its fraction out, and so rounds it. */
#define ROUNDER 12582912.0f

/* Where a tile starts, and what it fetches meanwhile. `number` counts the weight's rows through all its matrices. */
typedef struct {
    size_t number, row, output, gap;
    uintptr_t prefetch; /* Not a pointer, since it may run past the end of the weight. */
    size_t prefetch_step;
} Tile;

typedef float Quad __attribute__((vector_size(16)));

static inline uint32_t size_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits & 0x7FFFFFFFu;
}

static inline bool is_amd(void) {
#ifdef __x86_64__
    return __builtin_cpu_is("amd");
#else
    return false;
#endif
}

/* How far ahead each of this many streams is fetched. */
static inline size_t prefetch_bytes(int streams) { return streams == FEW_STREAMS ? 2048 : 1024; }

static inline __attribute__((always_inline)) void fetch(int streams, uintptr_t address) {
    if (streams == FEW_STREAMS) {
        __builtin_prefetch((const void *)address, 0, 0);
    } else {
        __builtin_prefetch((const void *)address, 0, 2);
    }
}

/* Copy the end of each of `count` rows, which does not fill a register, to a register's worth of zeros. */
static void copy_ends(char *ends, size_t vector_bytes, const char *rows, size_t gap_bytes, int count, size_t bytes) {
    memset(ends, 0, count * vector_bytes);
    for (int i = 0; i < count; i++) {
        memcpy(ends + i * vector_bytes, rows + i * gap_bytes + bytes - bytes % vector_bytes, bytes % vector_bytes);
    }
}

#define UNROLLED _Pragma("GCC unroll 8")
#define JOIN(name, set) name##_##set
#define JOIN_VALUES(name, set) JOIN(name, set)
#define NAMED(name) JOIN_VALUES(name, SET)
#define QUOTE(name) #name
#define QUOTED(name) QUOTE(name)

/* Call `function` with `type` as a constant, so that the compiler makes one loop for each type. */
#define FOR_WEIGHT_TYPE(type, function, ...)                \
    ((type) == FLOAT32    ? function(FLOAT32, __VA_ARGS__)  \
     : (type) == BFLOAT16 ? function(BFLOAT16, __VA_ARGS__) \
     : (type) == INT8     ? function(INT8, __VA_ARGS__)     \
                          : function(INT4, __VA_ARGS__))

/* The compiler turns these vectors into NEON on Arm, and into SSE on an x86 without AVX2. */
typedef int32_t Products __attribute__((vector_size(32)));
#define SET portable
#define TARGET
#define VECTOR_BYTES 16
#define TILE_ROWS 2
#define ADD_PRODUCTS(sums, a, b)                                                                        \
    ({                                                                                                  \
        const Products p = __builtin_convertvector(a, Products) * __builtin_convertvector(b, Products); \
        (sums) + (Ints){p[0], p[2], p[4], p[6]} + (Ints){p[1], p[3], p[5], p[7]};                       \
    })
#define PERMUTE(values, places)                       \
    ({                                                \
        const Floats v = (values);                    \
        const Ints i = (places);                      \
        (Floats){v[i[0]], v[i[1]], v[i[2]], v[i[3]]}; \
    })
#include "vectors.h"

#ifdef __x86_64__
#include <immintrin.h>

#define SET avx2
#define TARGET __attribute__((target("avx2,fma")))
#define VECTOR_BYTES 32
#define TILE_ROWS 2
#define ADD_PRODUCTS(sums, a, b) ((sums) + (Ints)_mm256_madd_epi16((__m256i)(a), (__m256i)(b)))
#define PERMUTE(values, places) ((Floats)_mm256_permutevar8x32_ps((__m256)(values), (__m256i)(places)))
#include "vectors.h"

#define SET avx512
#define TARGET __attribute__((target("avx512f,avx512vl,avx512bw,avx2,fma")))
#define VECTOR_BYTES 64
#define TILE_ROWS 4
#define ADD_PRODUCTS(sums, a, b) ((sums) + (Ints)_mm512_madd_epi16((__m512i)(a), (__m512i)(b)))
#define PERMUTE(values, places) ((Floats)_mm512_permutexvar_ps((__m512i)(places), (__m512)(values)))
#include "vectors.h"

#define SET avx512_vnni
#define TARGET __attribute__((target("avx512f,avx512vl,avx512bw,avx512vnni,avx2,fma")))
#define VECTOR_BYTES 64
#define TILE_ROWS 4
#define ADD_PRODUCTS(sums, a, b) ((Ints)_mm512_dpwssd_epi32((__m512i)(sums), (__m512i)(a), (__m512i)(b)))
#define PERMUTE(values, places) ((Floats)_mm512_permutexvar_ps((__m512i)(places), (__m512)(values)))
#include "vectors.h"
#endif

size_t find_instruction_sets(const InstructionSet **found) {
    size_t count = 0;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw")) {
        if (__builtin_cpu_supports("avx512vnni")) found[count++] = &set_avx512_vnni;
        found[count++] = &set_avx512;
    }
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found[count++] = &set_avx2;
#endif
    found[count++] = &set_portable;
    return count;
}
