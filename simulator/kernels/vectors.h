/* Vectors in the extension that GCC and Clang share. The sources are built once for each width, LANES: on x86-64 as 16
 * floats for AVX-512 and 8 for AVX2, and elsewhere as 4, which suits NEON. */

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__x86_64__) && LANES == 16
#define KERNEL __attribute__((target("avx512f,avx512vl,avx512bw,avx512dq,fma")))
#elif defined(__x86_64__)
#define KERNEL __attribute__((target("avx2,fma")))
#else
#define KERNEL
#endif

#ifdef __x86_64__
#define IN_REGISTER "+v"
#else
#define IN_REGISTER "+w"
#endif

#define INLINE KERNEL static inline __attribute__((always_inline))
/* A loop over a tile's few vectors, unrolled so that they stay in registers. */
#define EACH(i, n) _Pragma("GCC unroll 16") for (int i = 0; i < (n); i++)
#define FOR(i, n) for (int64_t i = 0; i < (n); i++)

typedef float vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t mask __attribute__((vector_size(4 * LANES)));
typedef uint8_t bytes __attribute__((vector_size(LANES), aligned(1), may_alias));

#define AT(pointer) (*(vector *)(pointer))

INLINE vector choose(mask where, vector yes, vector no) { return (vector)((where & (mask)yes) | (~where & (mask)no)); }

INLINE vector other_half(vector v) {
    vector swapped;
    EACH(l, LANES) swapped[l] = v[(l + LANES / 2) % LANES];
    return swapped;
}

INLINE float sum_of(vector v) {
    typedef float four __attribute__((vector_size(16)));
    union { vector whole; four quarter[LANES / 4]; } parts = {v};
    four half = parts.quarter[0];
    EACH(i, LANES / 4 - 1) half += parts.quarter[i + 1];
    return (half[0] + half[2]) + (half[1] + half[3]);
}

static inline int64_t round_up(int64_t n, int64_t unit) { return (n + unit - 1) / unit * unit; }

/* So many numbers of four bytes, from the start of a cache line; or null. */
static inline void *zeros(int64_t n) {
    void *memory = NULL;
    return posix_memalign(&memory, 64, 4 * n) ? NULL : memset(memory, 0, 4 * n);
}
