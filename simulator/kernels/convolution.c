/* A convolution and the 2x2 max-pooling after it, as one layer, with each client's own weights.
 *
 * The forward pass pools in registers. Three quarters of the convolution's outputs then have no gradient, and a ReLU
 * takes away more, so the backward pass visits only the rest.
 *
 * Both work on one picture at a time, copied with its padding and with the channels innermost. There, each row of the
 * filter meets one unbroken run of numbers.
 */

#include "program.h"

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
    f.window = zeros(f.windows);
    f.picture = zeros(f.size);
    if (f.window) FOR(w, f.windows) f.window[w] = 2 * (w / s->pooled_width * down + w % s->pooled_width * right);
    return f;
}

INLINE void load_picture(const Shape *s, const Frame *f, const float *x) {
    const int64_t channels = s->channels, width = s->width, a_channel = s->steps[2], a_pixel = s->steps[4];
    FOR(y, s->height) {
        float *restrict to = f->picture + (y + s->padding_y) * f->line + s->padding_x * channels;
        const float *restrict from = x + y * s->steps[3];
        if (a_pixel == channels && (a_channel == 1 || channels == 1)) memcpy(to, from, 4 * width * channels);
        else if (a_pixel == 1 && channels == 3) FOR(i, width) EACH(c, 3) to[i * 3 + c] = from[c * a_channel + i];
        else FOR(c, channels) FOR(i, width) to[i * channels + c] = from[c * a_channel + i * a_pixel];
    }
}

/* Where a filter holds the weight for place `t` of its row `y`. */
static inline int64_t in_filter(const Shape *s, int64_t y, int64_t t) {
    return (t % s->channels * s->filter_height + y) * s->filter_width + t / s->channels;
}

enum { SUMS = 12, PIECES = 5 }; /* The vectors in a tile of each pass. */

/* One picture's pooled outputs, for a vector of filters whose `packed` weights meet it at `taps`, and then their biases.
 * If the filters are `paired`, the vector's second half has them again, moved to the right by one output. */
INLINE void pool_picture(const Frame *f, const int paired, const float *packed, const int32_t *taps, int64_t depth,
                         int64_t filters, float *pooled, uint8_t *winners) {
    const int corners = paired ? 2 : 4, windows = SUMS / corners;
    const int64_t corner[4] = {0, f->corner[paired ? 2 : 1], f->corner[2], f->corner[3]}, count = f->windows;
    for (int64_t w = 0; w < count; w += windows) {
        const float *start[SUMS];
        vector sums[SUMS];
        EACH(i, windows) start[i] = f->picture + f->window[w + i < count ? w + i : w];
        EACH(i, SUMS) sums[i] = AT(packed + depth * LANES);
        FOR(t, depth) EACH(c, corners) {
            int64_t place = taps[t] + corner[c];
            __asm__("" : "+r"(place)); /* Or the compiler keeps a pointer for each sum, and runs out of registers. */
            EACH(i, windows) sums[i * corners + c] += start[i][place] * AT(packed + t * LANES);
        }
        EACH(i, windows) if (w + i < count) {
            vector best = sums[i * corners];
            mask winner = {0};
            EACH(c, 3) {
                vector next = sums[i * corners + (c + 1) / (4 / corners)];
                if (paired && c != 1) next = other_half(next);
                mask wins = (next > best) | (next != next); /* As in torch, the first of equals wins, and so does NaN. */
                best = choose(wins, next, best), winner = (wins & (c + 1)) | (~wins & winner);
            }
            AT(pooled + (w + i) * filters) = best;
            *(bytes *)(winners + (w + i) * filters) = __builtin_convertvector(winner, bytes);
        }
    }
}

/* Fills `pooled` [clients, samples, windows, filters], and `winners` likewise with each maximum's corner. Whole vectors
 * are stored, so both need room for one more. The biases may be null. */
KERNEL int convolve_and_pool(const Instruction *i, float **at) {
    const Shape *s = (const Shape *)i->size;
    float *pooled = at[0];
    uint8_t *winners = (uint8_t *)at[1];
    const float *x = at[2], *weights = at[3], *biases = at[4];
    const Frame f = frame_of(s);
    const int64_t filters = s->filters, size = s->filter_height * f.run, right = f.corner[1];
    const int paired = 2 * filters <= LANES && right < f.run;
    const int64_t run = f.run + paired * right, depth = s->filter_height * run, room = LANES * (depth + 1);
    float *packed = zeros(round_up(filters, LANES) / LANES * room);
    int32_t *taps = zeros(depth + 2 * size), *sources = taps + depth, *targets = sources + size;
    int failed = !(f.window && f.picture && packed && taps);
    if (!failed) {
        FOR(t, depth) taps[t] = t / run * f.line + t % run;
        FOR(t, size) sources[t] = in_filter(s, t / f.run, t % f.run), targets[t] = (t / f.run * run + t % f.run) * LANES;
    }
    if (!failed) FOR(k, s->clients) {
        FOR(half, 1 + paired) FOR(o, filters) {
            float *lane = packed + o / LANES * room + o % LANES + half * LANES / 2;
            FOR(t, size) lane[targets[t] + half * right * LANES] = weights[(k * filters + o) * size + sources[t]];
            lane[depth * LANES] = biases ? biases[k * filters + o] : 0;
        }
        FOR(b, s->samples) {
            load_picture(s, &f, x + k * s->steps[0] + b * s->steps[1]);
            /* The last vector comes first, since its spare lanes land on the next window's first filters. */
            for (int64_t o = (filters - 1) / LANES * LANES; o >= 0; o -= LANES) {
                int64_t place = (k * s->samples + b) * f.windows * filters + o;
                if (paired) pool_picture(&f, 1, packed, taps, depth, filters, pooled + place, winners + place);
                else pool_picture(&f, 0, packed + o / LANES * room, taps, depth, filters, pooled + place, winners + place);
            }
        }
    }
    free(f.window), free(f.picture), free(packed), free(taps);
    return failed ? NO_MEMORY : DONE;
}

/* From the `gradient` of `pooled`, fills those of the weights, the biases and, unless it is null, the input, with its channels innermost. */
KERNEL int convolve_and_pool_backward(const Instruction *i, float **at) {
    const Shape *s = (const Shape *)i->size;
    float *of_weights = at[0], *of_biases = at[1], *of_x = at[2];
    const float *gradient = at[3], *x = at[4], *weights = at[5];
    const uint8_t *winners = (const uint8_t *)at[6];
    const Frame f = frame_of(s);
    /* A filter is held in pieces of one vector. Those at the end of a row reach past it, with weights of 0. */
    const int64_t depth = s->filter_height * f.run, filters = s->filters, a_row = round_up(f.run, LANES) / LANES;
    const int64_t pieces = s->filter_height * a_row, padded = round_up(pieces, PIECES), room = padded * LANES;
    float *packed = zeros(2 * filters * room + f.size + f.windows), *sums = packed + filters * room;
    float *of_picture = sums + filters * room, *values = of_picture + f.size;
    int32_t *piece = zeros(padded + f.windows + 2 * depth), *places = piece + padded;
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
                    float value = gradient[w * filters + o];
                    values[count] = value, places[count] = f.window[w] + f.corner[winners[w * filters + o]];
                    count += value != 0;
                }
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
            gradient += f.windows * filters, winners += f.windows * filters;
            if (of_x) FOR(y, s->height) {
                memcpy(of_x, of_picture + (y + s->padding_y) * f.line + s->padding_x * s->channels, 4 * s->width * s->channels);
                of_x += s->width * s->channels;
            }
        }
        FOR(o, filters) FOR(t, depth) of_weights[(k * filters + o) * depth + sources[t]] = sums[o * room + targets[t]];
    }
    free(f.window), free(f.picture), free(packed), free(piece);
    return failed ? NO_MEMORY : DONE;
}
