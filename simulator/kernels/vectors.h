/* Vectors in the extension that GCC and Clang share: AVX2 on x86-64, and NEON on aarch64. */

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifdef __x86_64__
#define KERNEL __attribute__((target("avx2,fma")))
#define LANES 8
#define IN_REGISTER "+x"
#else
#define KERNEL
#define LANES 4
#define IN_REGISTER "+w"
#endif

#define INLINE KERNEL static inline __attribute__((always_inline))
/* A loop over a tile's few vectors, unrolled so that they stay in registers. */
#define EACH(i, n) _Pragma("GCC unroll 16") for (int i = 0; i < (n); i++)
#define FOR(i, n) for (int64_t i = 0; i < (n); i++)

typedef float vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t mask __attribute__((vector_size(4 * LANES)));

#define AT(pointer) (*(vector *)(pointer))

INLINE vector choose(mask where, vector yes, vector no) { return (vector)((where & (mask)yes) | (~where & (mask)no)); }

INLINE float sum_of(vector v) {
    typedef float four __attribute__((vector_size(16)));
    four half = {v[0], v[1], v[2], v[3]};
    if (LANES == 8) half += (four){v[LANES - 4], v[LANES - 3], v[LANES - 2], v[LANES - 1]};
    return (half[0] + half[2]) + (half[1] + half[3]);
}

static inline int64_t round_up(int64_t n, int64_t unit) { return (n + unit - 1) / unit * unit; }
