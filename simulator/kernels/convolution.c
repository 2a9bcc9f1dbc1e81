/* A convolution and the 2x2 max-pooling after it, as one layer, with each client's own weights.
 *
 * The forward pass pools in registers. Three quarters of the convolution's outputs then have no gradient, and a ReLU
 * takes away more, so the backward pass visits only the rest.
 *
 * Both work on one picture at a time, copied with its padding and with the channels innermost. There, each row of the
 * filter meets one unbroken run of numbers.
 */

#include "vectors.h"

typedef struct {
    int64_t clients, samples, channels, height, width;
    int64_t steps[5]; /* The strides of the input, along those axes. */
    int64_t filters, filter_height, filter_width, stride_y, stride_x, padding_y, padding_x;
    int64_t pooled_height, pooled_width;
} Shape;

typedef struct {
    int64_t line, size, run, windows; /* Numbers in a line, in the picture and in a filter's row; pooled pixels. */
    int64_t corner[4];                /* Where each of a window's four outputs begins, from the first. */
    int32_t *window;                  /* Where each window's first output begins. */
    float *picture;
} Frame;

static Frame frame_of(const Shape *s) {
    int64_t line = (s->width + 2 * s->padding_x) * s->channels, down = s->stride_y * line;
    int64_t right = s->stride_x * s->channels;
    Frame f = {line, (s->height + 2 * s->padding_y) * line + LANES, s->filter_width * s->channels,
               s->pooled_height * s->pooled_width, {0, right, down, down + right}};
    f.window = malloc(4 * f.windows);
    f.picture = calloc(f.size, 4);
    if (f.window) FOR(w, f.windows) f.window[w] = 2 * (w / s->pooled_width * down + w % s->pooled_width * right);
    return f;
}

INLINE void load_picture(const Shape *s, const Frame *f, const float *x) {
    const int64_t channels = s->channels, width = s->width, step = s->steps[4];
    FOR(c, channels) FOR(y, s->height) {
        float *to = f->picture + (y + s->padding_y) * f->line + s->padding_x * channels + c;
        const float *from = x + c * s->steps[2] + y * s->steps[3];
        if (channels == 1 && step == 1) memcpy(to, from, 4 * width);
        else FOR(i, width) to[i * channels] = from[i * step];
    }
}

/* Where a filter holds the weight for place `t` of its row `y`. */
static inline int64_t in_filter(const Shape *s, int64_t y, int64_t t) {
    return (t % s->channels * s->filter_height + y) * s->filter_width + t / s->channels;
}

enum { WINDOWS = 3, PIECES = 5 }; /* The sizes of the tiles. */

/* Fills `pooled` [clients, samples, filters, windows], and `winners` likewise with each maximum's corner, unless it is
 * null. Returns 0, or 1 if memory ran out. */
KERNEL int convolve_and_pool(const Shape *s, const float *x, const float *weights, const float *biases, float *pooled,
                             uint8_t *winners) {
    const Frame f = frame_of(s);
    const int64_t depth = s->filter_height * f.run, filters = s->filters, padded = round_up(filters, LANES);
    /* A lane for each filter. The bias follows its weights. */
    float *packed = calloc(padded * (depth + 1), 4);
    int32_t *taps = malloc(8 * depth), *sources = taps + depth;
    int failed = !(f.window && f.picture && packed && taps);
    if (!failed) FOR(t, depth) taps[t] = t / f.run * f.line + t % f.run, sources[t] = in_filter(s, t / f.run, t % f.run);
    if (!failed) FOR(k, s->clients) {
        FOR(o, filters) {
            float *lane = packed + o / LANES * LANES * (depth + 1) + o % LANES;
            FOR(t, depth) lane[t * LANES] = weights[(k * filters + o) * depth + sources[t]];
            lane[depth * LANES] = biases ? biases[k * filters + o] : 0;
        }
        FOR(b, s->samples) {
            load_picture(s, &f, x + k * s->steps[0] + b * s->steps[1]);
            for (int64_t o = 0; o < filters; o += LANES) for (int64_t w = 0; w < f.windows; w += WINDOWS) {
                const float *own = packed + o * (depth + 1), *start[WINDOWS];
                vector sums[WINDOWS][4];
                EACH(i, WINDOWS) {
                    start[i] = f.picture + f.window[w + i < f.windows ? w + i : w];
                    EACH(c, 4) sums[i][c] = AT(own + depth * LANES);
                }
                FOR(t, depth) {
                    vector weight = AT(own + t * LANES);
                    EACH(c, 4) {
                        int64_t place = taps[t] + f.corner[c];
                        __asm__("" : "+r"(place)); /* Or the compiler keeps 12 pointers, for which it has no room. */
                        EACH(i, WINDOWS) sums[i][c] += start[i][place] * weight;
                    }
                }
                EACH(i, WINDOWS) if (w + i < f.windows) {
                    vector best = sums[i][0];
                    mask corner = {0};
                    EACH(c, 3) { /* As in torch, the first of equals wins, and so does NaN. */
                        mask wins = (sums[i][c + 1] > best) | (sums[i][c + 1] != sums[i][c + 1]);
                        best = choose(wins, sums[i][c + 1], best), corner = (wins & (c + 1)) | (~wins & corner);
                    }
                    int64_t at = ((k * s->samples + b) * filters + o) * f.windows + w + i;
                    EACH(l, LANES) if (o + l < filters) pooled[at + l * f.windows] = best[l];
                    if (winners) EACH(l, LANES) if (o + l < filters) winners[at + l * f.windows] = corner[l];
                }
            }
        }
    }
    free(f.window), free(f.picture), free(packed), free(taps);
    return failed;
}

/* From the `gradient` of `pooled`, fills those of the weights, the biases and, unless it is null, a contiguous input. */
KERNEL int convolve_and_pool_backward(const Shape *s, const float *x, const float *weights, const float *gradient,
                                      const uint8_t *winners, float *of_x, float *of_weights, float *of_biases) {
    const Frame f = frame_of(s);
    /* A filter is held in pieces of one vector. Those at the end of a row reach past it, with weights of 0. */
    const int64_t depth = s->filter_height * f.run, filters = s->filters, a_row = round_up(f.run, LANES) / LANES;
    const int64_t pieces = s->filter_height * a_row, padded = round_up(pieces, PIECES), room = padded * LANES;
    float *packed = calloc(2 * filters * room + f.size + f.windows, 4), *sums = packed + filters * room;
    float *of_picture = sums + filters * room, *values = of_picture + f.size;
    int32_t *piece = calloc(padded + f.windows + 2 * depth, 4), *places = piece + padded;
    int32_t *sources = places + f.windows, *targets = sources + depth;
    int failed = !(f.window && f.picture && packed && piece);
    if (!failed) {
        FOR(p, pieces) piece[p] = p / a_row * f.line + p % a_row * LANES;
        FOR(t, depth) sources[t] = in_filter(s, t / f.run, t % f.run), targets[t] = t / f.run * a_row * LANES + t % f.run;
    }
    if (!failed) FOR(k, s->clients) {
        if (of_x) FOR(o, filters) FOR(t, depth) packed[o * room + targets[t]] = weights[(k * filters + o) * depth + sources[t]];
        memset(sums, 0, 4 * filters * room), memset(of_biases + k * filters, 0, 4 * filters);
        FOR(b, s->samples) {
            load_picture(s, &f, x + k * s->steps[0] + b * s->steps[1]);
            if (of_x) memset(of_picture, 0, 4 * f.size);
            FOR(o, filters) {
                int64_t count = 0;
                FOR(w, f.windows) {
                    values[count] = gradient[w], places[count] = f.window[w] + f.corner[winners[w]];
                    count += gradient[w] != 0;
                }
                gradient += f.windows, winners += f.windows;
                for (int64_t p = 0; p < padded; p += PIECES) {
                    vector tile[PIECES] = {0};
                    float total = 0;
                    FOR(e, count) {
                        total += values[e];
                        EACH(i, PIECES) tile[i] += values[e] * AT(f.picture + piece[p + i] + places[e]);
                    }
                    EACH(i, PIECES) AT(sums + o * room + (p + i) * LANES) += tile[i];
                    if (!p) of_biases[k * filters + o] += total;
                }
                if (of_x) FOR(e, count) {
                    float value = values[e], *to = of_picture + places[e];
                    FOR(p, pieces) AT(to + piece[p]) += value * AT(packed + o * room + p * LANES);
                }
            }
            if (of_x) FOR(c, s->channels) FOR(y, s->height) {
                const float *from = of_picture + (y + s->padding_y) * f.line + s->padding_x * s->channels + c;
                FOR(i, s->width) *of_x++ = from[i * s->channels];
            }
        }
        FOR(o, filters) FOR(t, depth) of_weights[(k * filters + o) * depth + sources[t]] = sums[o * room + targets[t]];
    }
    free(f.window), free(f.picture), free(packed), free(piece);
    return failed;
}
