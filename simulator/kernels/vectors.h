/* Vectors in the extension that GCC and Clang share. The sources are built once for each width, LANES: on x86-64 as 16
 * floats for AVX-512 and 8 for AVX2, and elsewhere as 4, which suits NEON. */

#ifdef __x86_64__
#include <immintrin.h>
#endif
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

INLINE vector splat(float value) { return value - (vector){0}; }

INLINE mask lane_numbers(void) {
    mask lanes;
    EACH(l, LANES) lanes[l] = l;
    return lanes;
}

INLINE mask lanes_below(int64_t count) { return lane_numbers() < (int32_t)(count < LANES ? count : LANES); }

/* With zeros after its first `count` lanes. */
INLINE vector first(vector v, int64_t count) { return (vector)((mask)v & lanes_below(count)); }

#if defined(__x86_64__) && LANES == 16
#define LOAD_SOME(from, count) _mm512_maskz_loadu_ps((1u << (count)) - 1, from)
#define STORE_SOME(to, count, v) _mm512_mask_storeu_ps(to, (1u << (count)) - 1, v)
#define square_root _mm512_sqrt_ps
#define bits_of(where) (uint64_t)_mm512_movepi32_mask((__m512i)(where))
#define GATHER(from, stride, count) \
    _mm512_mask_i32gather_ps(splat(0), (count) < LANES ? (1u << (count)) - 1 : -1, (__m512i)(lane_numbers() * (int32_t)(stride)), from, 4)
#elif defined(__x86_64__) && LANES == 8
#define LOAD_SOME(from, count) _mm256_maskload_ps(from, (__m256i)lanes_below(count))
/* AMD's processors take dozens of cycles for AVX's masked store. */
INLINE void STORE_SOME(float *to, int64_t count, vector v) {
    __m128 part = _mm256_castps256_ps128(v);
    if (count & 4) _mm_storeu_ps(to, part), part = _mm256_extractf128_ps(v, 1), to += 4;
    if (count & 2) _mm_storeu_si64(to, _mm_castps_si128(part)), part = _mm_movehl_ps(part, part), to += 2;
    if (count & 1) _mm_store_ss(to, part);
}
#define STORE_SOME STORE_SOME
#define square_root _mm256_sqrt_ps
#define bits_of(where) (uint64_t)_mm256_movemask_ps((__m256)(where))
#else
INLINE vector square_root(vector v) {
    EACH(l, LANES) v[l] = __builtin_sqrtf(v[l]);
    return v;
}

INLINE uint64_t bits_of(mask where) { return (where[0] & 1) | (where[1] & 2) | (where[2] & 4) | (where[3] & 8); }
#endif

/* So many numbers, or a whole vector if they are more. No memory past them is touched. */
INLINE vector load(const float *from, int64_t stride, int64_t count) {
    if (stride == 1 && count >= LANES) return AT(from);
#ifdef LOAD_SOME
    if (stride == 1) return LOAD_SOME(from, count);
#endif
    if (!stride) return splat(*from);
#ifdef GATHER
    if (stride < INT32_MAX / LANES) return GATHER(from, stride, count);
#endif
    float some[LANES] = {0};
    for (int l = 0; l < LANES && l < count; l++) some[l] = from[l * stride];
    return AT(some);
}

INLINE void store(float *to, int64_t stride, int64_t count, vector v) {
    if (stride == 1 && count >= LANES) AT(to) = v;
#ifdef STORE_SOME
    else if (stride == 1) STORE_SOME(to, count, v);
#endif
    else for (int l = 0; l < LANES && l < count; l++) to[l * stride] = v[l];
}

/* e to a power of at most 0: a power of 2, times Taylor's series for the rest. It is 0 below e^-87. */
INLINE vector exponential(vector x) {
    const vector rounder = splat(0x1.8p23f), shifted = x * 1.44269504f + rounder, whole = shifted - rounder;
    const vector rest = x - whole * 0.693359375f + whole * 2.12194440e-4f;
    vector series = splat(1);
    EACH(term, 7) series = 1 + series * rest * (1.f / (7 - term));
    return choose(x < -87, splat(0), series * (vector)(((mask)shifted - (mask)rounder + 127) * (1 << 23)));
}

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
