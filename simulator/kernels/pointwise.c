/* Kernels that take their operands entry by entry, or row by row. */

#include <math.h>

#include "program.h"

#define STRIDE(o, axis) i->operand[o].stride[axis]
#define ROWS FOR(p, i->size[0]) FOR(q, i->size[1]) FOR(r, i->size[2])
#define ROW(o) (at[o] + p * STRIDE(o, 0) + q * STRIDE(o, 1) + r * STRIDE(o, 2))
#define VECTORS for (int64_t k = 0, left = length; left > 0; k += LANES, left -= LANES)
#define GET(o) load(row[o] + k * step[o], step[o], left)
#define PUT(value) store(row[0] + k * step[0], step[0], left, value)
#define OVER_ROWS(name, operands, ...)                                                   \
    KERNEL int name(const Instruction *i, float **at) {                                  \
        const float alpha = i->alpha;                                                    \
        const int64_t length = i->size[3];                                               \
        int64_t step[OPERANDS] = {0};                                                    \
        float *row[OPERANDS] = {0};                                                      \
        EACH(o, operands) step[o] = STRIDE(o, 3);                                        \
        ROWS {                                                                           \
            EACH(o, operands) row[o] = ROW(o);                                           \
            __VA_ARGS__                                                                  \
        }                                                                                \
        return (void)alpha, DONE;                                                        \
    }
/* The result is an expression in the vectors a, b and c. Where no operand has gaps, whole vectors get a loop with no
 * branch, in which an operand that is one number is a vector of copies. */
#define WHOLE(o) AT(from[o] + k * step[o])
#define POINTWISE(name, inputs, expression)                                                                 \
    INLINE vector name##_of(vector a, vector b, vector c, float alpha) { return expression; }               \
    OVER_ROWS(name, 1 + inputs, {                                                                           \
        vector copies[4];                                                                                   \
        const float *from[4];                                                                               \
        int64_t k = 0, is_dense = step[0] == 1 && length >= 4 * LANES;                                      \
        EACH(o, 1 + inputs) is_dense &= step[o] <= 1;                                                       \
        if (is_dense) {                                                                                     \
            EACH(o, 1 + inputs) copies[o] = splat(*row[o]), from[o] = step[o] ? row[o] : (float *)&copies[o]; \
            for (; k + LANES <= length; k += LANES)                                                         \
                AT(row[0] + k) = name##_of(WHOLE(1), WHOLE(inputs > 1 ? 2 : 1), WHOLE(inputs), alpha);      \
        }                                                                                                   \
        for (int64_t left = length - k; left > 0; k += LANES, left -= LANES)                                \
            PUT(name##_of(GET(1), GET(inputs > 1 ? 2 : 1), GET(inputs), alpha));                            \
    })
#define BY_LIBM(name, function) OVER_ROWS(name, 2, FOR(k, length) row[0][k * step[0]] = function(row[1][k * step[1]]);)

INLINE vector ceiling(vector a) {
    vector whole = __builtin_convertvector(__builtin_convertvector(a, mask), vector);
    return choose((a > -0x1p23f) & (a < 0x1p23f), whole + choose(whole < a, splat(1), splat(0)), a);
}

static inline float logistic(float x) { return 1 / (1 + expf(-x)); }

POINTWISE(map_scale, 1, alpha * a)
POINTWISE(map_add, 2, a + alpha * b)
POINTWISE(map_multiply, 2, a * b)
POINTWISE(map_divide, 2, a / b)
POINTWISE(map_add_product, 3, a + alpha * b * c)
POINTWISE(map_lerp, 3, a + c * (b - a))
POINTWISE(map_maximum, 2, choose((a > b) | (a != a), a, b))
POINTWISE(map_minimum, 2, choose((a < b) | (a != a), a, b))
POINTWISE(map_if_positive, 2, choose(b <= 0, splat(0), a))
POINTWISE(map_leak, 2, choose(b > 0, a, alpha * a))
/* A truth value is 1 or 0. */
POINTWISE(map_less, 2, choose(a < b, splat(1), splat(0)))
POINTWISE(map_at_most, 2, choose(a <= b, splat(1), splat(0)))
POINTWISE(map_where, 3, choose(a != 0, b, c))
POINTWISE(map_tanh_backward, 2, a * (1 - b * b))
POINTWISE(map_sigmoid_backward, 2, a * b * (1 - b))
POINTWISE(map_ceil, 1, ceiling(a))
POINTWISE(map_sqrt, 1, square_root(a))
BY_LIBM(map_exp, expf)
BY_LIBM(map_expm1, expm1f)
BY_LIBM(map_log, logf)
BY_LIBM(map_tanh, tanhf)
BY_LIBM(map_sigmoid, logistic)

/* Adds alpha * a * b to the result, which has a stride of 0 along each axis that is summed. */
OVER_ROWS(add_up, 3, {
    vector total = {0};
    if (step[0]) VECTORS PUT(GET(0) + alpha * GET(1) * GET(2));
    else VECTORS total += first(GET(1) * GET(2), left);
    if (!step[0]) *row[0] += alpha * sum_of(total);
})

#define ENTRY(o) row[o][k * step[o]]

OVER_ROWS(log_softmax, 2, {
    float top = -INFINITY, total = 0;
    FOR(k, length) top = ENTRY(1) > top ? ENTRY(1) : top;
    VECTORS total += sum_of(first(exponential(GET(1) - top), left));
    total = logf(total);
    VECTORS PUT(GET(1) - top - total);
})

/* From the gradient of the output, and the output. */
OVER_ROWS(log_softmax_backward, 3, {
    vector total = {0};
    VECTORS total += first(GET(1), left);
    float sum = sum_of(total);
    VECTORS PUT(GET(1) - exponential(GET(2)) * sum);
})

/* In each row, the entry at the label in operand 2, negated. A label that equals beta counts for nothing. */
OVER_ROWS(pick, 2, {
    const int64_t k = ((const int64_t *)at[2])[r * STRIDE(2, 2)];
    if (k == i->beta) continue;
    if (k < 0 || k >= length) return OUT_OF_RANGE;
    ENTRY(0) = -ENTRY(1);
})

/* Whether each label equals alpha. */
OVER_ROWS(is_label, 1, FOR(k, length) ENTRY(0) = ((const int64_t *)at[1])[k * STRIDE(1, 3)] == i->alpha;)

/* Copies, to each row of the result, the row of a table that operand 2 names. With alpha, it may count from the end. */
OVER_ROWS(look_up, 2, {
    int64_t named = ((const int64_t *)at[2])[r * STRIDE(2, 2)], rows = i->size[4];
    if (named < (alpha ? -rows : 0) || named >= rows) return OUT_OF_RANGE;
    row[1] = at[1] + (named < 0 ? named + rows : named) * STRIDE(1, 2);
    VECTORS PUT(GET(1));
})

/* Adds each row of operand 1 to the row of the result that operand 2 names, unless that is beta. */
OVER_ROWS(add_rows, 2, {
    int64_t named = ((const int64_t *)at[2])[r * STRIDE(2, 2)];
    if (named == i->beta) continue;
    if (named < 0 || named >= i->size[4]) return OUT_OF_RANGE;
    row[0] = at[0] + named * STRIDE(0, 2);
    VECTORS PUT(GET(0) + GET(1));
})

/* The result is int64. What that can't hold becomes its least number, as in torch. */
OVER_ROWS(to_whole, 2, FOR(k, length) {
    int64_t *to = (int64_t *)at[0] + p * STRIDE(0, 0) + q * STRIDE(0, 1) + r * STRIDE(0, 2) + k * step[0];
    *to = fabsf(ENTRY(1)) < 0x1p63f ? (int64_t)ENTRY(1) : INT64_MIN;
})

OVER_ROWS(softmax, 2, {
    float top = -INFINITY;
    vector total = {0};
    FOR(k, length) top = ENTRY(1) > top ? ENTRY(1) : top;
    top = top == -INFINITY && alpha ? 0 : top; /* With alpha, a row that is all masked gives zeros. */
    VECTORS {
        const vector power = first(exponential(GET(1) - top), left);
        total += power, PUT(power);
    }
    const float sum = sum_of(total);
    VECTORS PUT(GET(0) * (sum ? 1 / sum : 0));
})

/* From the gradient of the output, and the output. */
OVER_ROWS(softmax_backward, 3, {
    vector total = {0};
    VECTORS total += first(GET(1) * GET(2), left);
    const float sum = sum_of(total);
    VECTORS PUT(GET(2) * (GET(1) - sum));
})

/* Adam's step on the weights and its two moments, from the gradient, epsilon and the rate. The betas are alpha and beta. */
OVER_ROWS(adam, 6, {
    const float of_first = 1 - i->alpha, beta = i->beta, of_second = 1 - i->beta;
    VECTORS {
        const vector g = GET(3), mean = GET(1) + of_first * (g - GET(1)), square = beta * GET(2) + of_second * g * g;
        store(row[1] + k * step[1], step[1], left, mean), store(row[2] + k * step[2], step[2], left, square);
        PUT(GET(0) + mean / (square_root(square) + GET(4)) * GET(5));
    }
})
