/* GroupNorm on [samples, pixels, channels] without gaps. LayerNorm is the same with one pixel and one group. */

#include <math.h>

#include "program.h"

#define SIZES const int64_t samples = i->size[0], pixels = i->size[1], channels = i->size[2], width = channels / i->size[3]
/* Over the vectors of a range of channels, of which `left` remain. */
#define OVER(from, count) for (int64_t c = from, left = count; left > 0; c += LANES, left -= LANES)
#define GET(tensor) load((tensor) + c, 1, left)
#define PUT(tensor, value) store((tensor) + c, 1, left, value)
#define AT_PIXEL(tensor) ((tensor) + (n * pixels + p) * channels)
#define GROUPS for (int64_t start = 0, g = n * i->size[3]; start < channels; start += width, g++)

INLINE float total(const float *values, int64_t start, int64_t count) {
    vector sum = {0};
    OVER(start, count) sum += GET(values);
    return sum_of(sum);
}

INLINE void fill(float *values, int64_t start, int64_t count, float value) { OVER(start, count) PUT(values, splat(value)); }

/* The weight and the bias may be null. */
KERNEL int normalize(const Instruction *i, float **at) {
    SIZES;
    float *result = at[0], *means = at[1], *scales = at[2], *sums = zeros(3 * channels), *mean = sums + channels, *scale = mean + channels;
    const float *x = at[3], *weight = at[4], *bias = at[5];
    if (!sums) return NO_MEMORY;
    FOR(n, samples) {
        OVER(0, channels) {
            vector sum = {0};
            FOR(p, pixels) sum += GET(AT_PIXEL(x));
            PUT(sums, sum);
        }
        GROUPS fill(mean, start, width, means[g] = total(sums, start, width) / (width * pixels));
        OVER(0, channels) {
            vector sum = {0}, centre = GET(mean);
            FOR(p, pixels) sum += (GET(AT_PIXEL(x)) - centre) * (GET(AT_PIXEL(x)) - centre);
            PUT(sums, sum);
        }
        GROUPS fill(scale, start, width, scales[g] = 1 / sqrtf(total(sums, start, width) / (width * pixels) + (float)i->alpha));
        OVER(0, channels) {
            const vector centre = GET(mean), factor = GET(scale) * (weight ? GET(weight) : splat(1)), shift = bias ? GET(bias) : splat(0);
            FOR(p, pixels) PUT(AT_PIXEL(result), (GET(AT_PIXEL(x)) - centre) * factor + shift);
        }
    }
    free(sums);
    return DONE;
}

/* Any of the three results may be null, and so may the weight. */
KERNEL int normalize_backward(const Instruction *i, float **at) {
    SIZES;
    float *of_x = at[0], *of_weight = at[1], *of_bias = at[2], *mean = zeros(4 * channels), *scale = mean + channels;
    float *plain = scale + channels, *along = plain + channels; /* The gradient's sum, and that of its product with the normalised x. */
    const float *gradient = at[3], *x = at[4], *means = at[5], *scales = at[6], *weight = at[7];
    if (!mean) return NO_MEMORY;
    if (of_weight) fill(of_weight, 0, channels, 0);
    if (of_bias) fill(of_bias, 0, channels, 0);
    FOR(n, samples) {
        GROUPS fill(mean, start, width, means[g]), fill(scale, start, width, scales[g]);
        OVER(0, channels) {
            vector sum = {0}, products = {0}, centre = GET(mean), factor = weight ? GET(weight) : splat(1);
            FOR(p, pixels) sum += GET(AT_PIXEL(gradient)), products += GET(AT_PIXEL(gradient)) * (GET(AT_PIXEL(x)) - centre);
            products *= GET(scale);
            if (of_weight) PUT(of_weight, GET(of_weight) + products);
            if (of_bias) PUT(of_bias, GET(of_bias) + sum);
            PUT(plain, sum * factor), PUT(along, products * factor);
        }
        GROUPS {
            fill(plain, start, width, total(plain, start, width) * scales[g] / (width * pixels));
            fill(along, start, width, total(along, start, width) * scales[g] * scales[g] / (width * pixels));
        }
        if (of_x) OVER(0, channels) {
            const vector centre = GET(mean), factor = GET(scale) * (weight ? GET(weight) : splat(1)), shift = GET(plain), slope = GET(along);
            FOR(p, pixels) PUT(AT_PIXEL(of_x), GET(AT_PIXEL(gradient)) * factor - (GET(AT_PIXEL(x)) - centre) * slope - shift);
        }
    }
    free(mean);
    return DONE;
}
