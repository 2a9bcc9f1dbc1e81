/* Convolutions with each client's own weights: alone, or as one layer with the 2x2 max-pooling after it.
 *
 * All passes work on copies of the pictures, with their padding and with the channels innermost. There, each row of the
 * filter meets one unbroken run of numbers.
 *
 * With pooling, the forward pass pools in registers. Three quarters of the convolution's outputs then have no gradient,
 * and a ReLU takes away more, so the backward pass visits only the rest.
 */

#include "convolution.h"

typedef struct {
    int64_t line, size, run, windows; /* Numbers in a line, in a picture and in a filter's row; a result's pixels. */
    int64_t corner[4];                /* Where each of a window's four outputs begins, from the first. */
    int32_t *window;                  /* Where each window's first output begins. */
    float *picture;
} Frame;

/* For so many `pictures` one after another, with windows of this `side`. */
static Frame frame_of(const Shape *s, int64_t side, int64_t pictures) {
    int64_t line = (s->width + 2 * s->padding_x) * s->channels, down = s->stride_y * line;
    int64_t right = s->stride_x * s->channels;
    Frame f = {line, (s->height + 2 * s->padding_y) * line + LANES, s->filter_width * s->channels,
               s->result_height * s->result_width, {0, right, down, down + right}};
    f.window = zeros(pictures * f.windows);
    f.picture = zeros(pictures * f.size);
    int32_t *next = f.window;
    if (next) FOR(p, pictures) FOR(y, s->result_height) FOR(x, s->result_width) *next++ = p * f.size + side * (y * down + x * right);
    return f;
}

INLINE void load_picture(const Shape *s, const Frame *f, int64_t picture, const float *x) {
    const int64_t channels = s->channels, width = s->width, a_channel = s->steps[2], a_pixel = s->steps[4];
    FOR(y, s->height) {
        float *restrict to = f->picture + picture * f->size + (y + s->padding_y) * f->line + s->padding_x * channels;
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

/* From a padded picture, without the padding. Returns where the next one goes. */
INLINE float *store_picture(const Shape *s, const Frame *f, const float *picture, float *to) {
    const int64_t line = s->width * s->channels;
    FOR(y, s->height) memcpy(to + y * line, picture + (y + s->padding_y) * f->line + s->padding_x * s->channels, 4 * line);
    return to + s->height * line;
}

enum { SUMS = 12, PIECES = 5, BAND = 48 }; /* The vectors in a tile of each pass; and the windows whose lines stay in the cache. */

/* One picture's pooled outputs, for some `vectors` of filters whose `packed` weights meet it at `taps`, and then their biases.
 * If the filters are `paired`, the vector's second half has them again, moved to the right by one output. */
INLINE void pool_picture(const Frame *f, const int paired, const int vectors, const float *packed, const int32_t *taps,
                         int64_t depth, int64_t filters, float *pooled, uint8_t *winners) {
    const int corners = paired ? 2 : 4, windows = SUMS / corners;
    const int64_t corner[4] = {0, f->corner[paired ? 2 : 1], f->corner[2], f->corner[3]}, count = f->windows;
    const int64_t room = LANES * (depth + 1);
    for (int64_t w = 0; w < count; w += windows) {
        const float *start[SUMS];
        vector sums[2][SUMS];
        EACH(i, windows) start[i] = f->picture + f->window[w + i < count ? w + i : w];
        EACH(v, vectors) EACH(i, SUMS) sums[v][i] = AT(packed + v * room + depth * LANES);
        FOR(t, depth) EACH(c, corners) {
            int64_t place = taps[t] + corner[c];
            __asm__("" : "+r"(place)); /* Or the compiler keeps a pointer for each sum, and runs out of registers. */
            EACH(i, windows) EACH(v, vectors) sums[v][i * corners + c] += start[i][place] * AT(packed + v * room + t * LANES);
        }
        EACH(i, windows) if (w + i < count) EACH(v, vectors) {
            vector best = sums[v][i * corners];
            mask winner = {0};
            EACH(c, 3) {
                vector next = sums[v][i * corners + (c + 1) / (4 / corners)];
                if (paired && c != 1) next = other_half(next);
                mask wins = (next > best) | (next != next); /* As in torch, the first of equals wins, and so does NaN. */
                best = choose(wins, next, best), winner = (wins & (c + 1)) | (~wins & winner);
            }
            AT(pooled + (w + i) * filters + v * LANES) = best;
            *(bytes *)(winners + (w + i) * filters + v * LANES) = __builtin_convertvector(winner, bytes);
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
    const Frame f = frame_of(s, 2, 1);
    const int64_t filters = s->filters, size = s->filter_height * f.run, right = f.corner[1];
    const int64_t wide = LANES == 16 && filters % 32 == 0 ? 32 : LANES; /* AVX-512 has the registers for two vectors. */
    const int paired = 2 * filters <= LANES && right < f.run;
    const int64_t run = f.run + paired * right, depth = s->filter_height * run, room = LANES * (depth + 1);
    float *packed = zeros(round_up(filters, LANES) / LANES * room);
    int32_t *taps = zeros(depth + 2 * size), *sources = taps + depth, *targets = sources + size;
    int failed = !(f.window && f.picture && packed && taps);
    if (!failed) {
        FOR(t, depth) taps[t] = t / run * f.line + t % run;
        FOR(y, s->filter_height) FOR(t, f.run) sources[y * f.run + t] = in_filter(s, y, t), targets[y * f.run + t] = (y * run + t) * LANES;
    }
    if (!failed) FOR(k, s->clients) {
        FOR(half, 1 + paired) for (int64_t o = 0; o < filters; o += LANES) {
            float *lanes = packed + o / LANES * room + half * LANES / 2;
            const int64_t count = filters - o < LANES ? filters - o : LANES;
            const float *own = weights + (k * filters + o) * size;
            FOR(t, size) store(lanes + targets[t] + half * right * LANES, 1, count, load(own + sources[t], size, count));
            if (biases) store(lanes + depth * LANES, 1, count, load(biases + k * filters + o, 1, count));
        }
        FOR(b, s->samples) {
            load_picture(s, &f, 0, x + k * s->steps[0] + b * s->steps[1]);
            /* The last vector comes first, since its spare lanes land on the next window's first filters. */
            for (int64_t o = (filters - 1) / wide * wide; o >= 0; o -= wide) {
                const int64_t place = (k * s->samples + b) * f.windows * filters + o;
                const float *own = packed + o / LANES * room;
                if (paired) pool_picture(&f, 1, 1, own, taps, depth, filters, pooled + place, winners + place);
                else if (wide > LANES) pool_picture(&f, 0, 2, own, taps, depth, filters, pooled + place, winners + place);
                else pool_picture(&f, 0, 1, own, taps, depth, filters, pooled + place, winners + place);
            }
        }
    }
    free(f.window), free(f.picture), free(packed), free(taps);
    return failed ? NO_MEMORY : DONE;
}

typedef struct {
    float gradient;
    int32_t place; /* Of what it is to be multiplied with. */
} Entry;

/* A bit for each of up to 64 filters whose gradient is not 0, and whose maximum was at this corner, or at any for -1. */
INLINE uint64_t live(const float *gradient, const uint8_t *winners, int corner, int64_t filters) {
    uint64_t bits = 0;
    for (int64_t o = 0; o < filters && o < 64; o += LANES) {
        mask is_live = first(load(gradient + o, 1, filters - o), filters - o) != 0;
        if (corner >= 0) is_live &= __builtin_convertvector(*(const bytes *)(winners + o), mask) == corner;
        bits |= bits_of(is_live) << o;
    }
    return bits;
}

/* Adds to some pieces of `to` each entry's gradient times the like pieces at its place in `from`. */
INLINE void add_entries(const Entry *entry, const Entry *end, const float *from, const int32_t *sources, float *to, const int32_t *targets) {
    vector tile[PIECES] = {0};
    if (entry == end) return;
    for (; entry < end; entry++) EACH(i, PIECES) tile[i] += entry->gradient * AT(from + sources[i] + entry->place);
    EACH(i, PIECES) AT(to + targets[i]) += tile[i];
}

/* From the `gradient` of `pooled`, fills those of the weights, the biases and, unless it is null, the input, with its channels innermost. */
KERNEL int convolve_and_pool_backward(const Instruction *i, float **at) {
    const Shape *s = (const Shape *)i->size;
    float *of_weights = at[0], *of_biases = at[1], *of_x = at[2];
    const float *gradient = at[3], *x = at[4], *weights = at[5];
    const uint8_t *winners = (const uint8_t *)at[6];
    const Frame f = frame_of(s, 2, 1);
    /* A filter is held in pieces of one vector. Those at the end of a row reach past it, with weights of 0. */
    const int64_t depth = s->filter_height * f.run, filters = s->filters, a_row = round_up(f.run, LANES) / LANES;
    const int64_t pieces = s->filter_height * a_row, padded = round_up(pieces, PIECES), room = padded * LANES;
    float *packed = zeros(2 * filters * room + f.size), *sums = packed + filters * room, *of_picture = sums + filters * room;
    int32_t *piece = zeros(padded + 2 * depth + filters), *sources = piece + padded, *targets = sources + depth, *counts = targets + depth;
    /* A band's outputs that have a gradient: filter by filter, and output by output. */
    Entry *by_filter = zeros(4 * filters * BAND), *by_output = by_filter + filters * BAND, *firsts[4 * BAND + 1];
    static const int32_t in_turn[PIECES] = {0, LANES, 2 * LANES, 3 * LANES, 4 * LANES};
    int failed = !(f.window && f.picture && packed && piece && by_filter);
    if (!failed) {
        FOR(p, pieces) piece[p] = p / a_row * f.line + p % a_row * LANES;
        FOR(y, s->filter_height) FOR(t, f.run) sources[y * f.run + t] = in_filter(s, y, t), targets[y * f.run + t] = y * a_row * LANES + t;
    }
    if (!failed) FOR(k, s->clients) {
        float *biases = memset(of_biases + k * filters, 0, 4 * filters);
        if (of_x) FOR(o, filters) FOR(t, depth) packed[o * room + targets[t]] = weights[(k * filters + o) * depth + sources[t]];
        if (k) memset(sums, 0, 4 * filters * room);
        FOR(b, s->samples) {
            load_picture(s, &f, 0, x + k * s->steps[0] + b * s->steps[1]);
            if (of_x) memset(of_picture, 0, 4 * f.size);
            for (const int32_t *band = f.window, *end = band + f.windows; band < end; band += BAND) {
                const int64_t windows = end - band < BAND ? end - band : BAND;
                Entry *next = firsts[0] = by_output;
                memset(counts, 0, 4 * filters);
                FOR(w, windows) {
                    for (int64_t o = 0; o < filters; o += LANES)
                        store(biases + o, 1, filters - o, load(biases + o, 1, filters - o) + load(gradient + o, 1, filters - o));
                    FOR(c, of_x ? 4 : 1) {
                        for (int64_t some = 0; some < filters; some += 64) {
                            for (uint64_t bits = live(gradient + some, winners + some, of_x ? c : -1, filters - some); bits; bits &= bits - 1) {
                                const int64_t o = some + __builtin_ctzll(bits);
                                by_filter[o * BAND + counts[o]++] = (Entry){gradient[o], band[w] + f.corner[winners[o]]};
                                *next++ = (Entry){gradient[o], o * room};
                            }
                        }
                        firsts[4 * w + c + 1] = next;
                    }
                    gradient += filters, winners += filters;
                }
                for (int64_t p = 0; p < padded; p += PIECES) {
                    FOR(o, filters) add_entries(by_filter + o * BAND, by_filter + o * BAND + counts[o], f.picture, piece + p, sums + o * room + p * LANES, in_turn);
                    if (of_x) FOR(e, 4 * windows) add_entries(firsts[e], firsts[e + 1], packed + p * LANES, in_turn, of_picture + band[e / 4] + f.corner[e % 4], piece + p);
                }
            }
            if (of_x) of_x = store_picture(s, &f, of_picture, of_x);
        }
        FOR(o, filters) FOR(t, depth) of_weights[(k * filters + o) * depth + sources[t]] = sums[o * room + targets[t]];
    }
    free(f.window), free(f.picture), free(packed), free(piece), free(by_filter);
    return failed ? NO_MEMORY : DONE;
}

enum { PIXELS_AT_ONCE = 196 };

/* Without pooling, each pass is a `Product`. What both need: a frame of several small pictures, and tables of places. */
typedef struct {
    Frame f;
    int64_t pictures, depth;
    int32_t *taps, *sources; /* For each of a filter's weights: its place in a window, and in the filter. */
    int32_t *rows, *numbers; /* The multiples of the number of filters, and those of 1. */
} Layer;

static Layer layer_of(const Shape *s) {
    const int64_t windows = s->result_height * s->result_width, depth = s->filter_height * s->filter_width * s->channels;
    const int64_t fitting = (PIXELS_AT_ONCE + windows - 1) / windows, pictures = fitting < s->samples ? fitting : s->samples;
    const int64_t rows = pictures * windows > depth ? pictures * windows : depth;
    Layer l = {frame_of(s, 1, pictures), pictures, depth, zeros(2 * depth + rows + s->filters)};
    if (!l.taps) return l;
    l.sources = l.taps + depth, l.rows = l.sources + depth, l.numbers = l.rows + rows;
    FOR(y, s->filter_height) FOR(t, l.f.run) l.taps[y * l.f.run + t] = y * l.f.line + t, l.sources[y * l.f.run + t] = in_filter(s, y, t);
    FOR(r, rows) l.rows[r] = r * s->filters;
    FOR(o, s->filters) l.numbers[o] = o;
    return l;
}

/* Fills `result` [clients, samples, pixels, filters]. The biases may be null. */
KERNEL int convolve(const Instruction *i, float **at) {
    const Shape *s = (const Shape *)i->size;
    const Layer l = layer_of(s);
    const int64_t filters = s->filters, depth = l.depth;
    const float *x = at[1], *weights = at[2], *biases = at[3];
    float *packed = zeros((depth + 1) * filters);
    int failed = !(l.f.window && l.f.picture && l.taps && packed);
    if (!failed) FOR(k, s->clients) {
        for (int64_t o = 0; o < filters; o += LANES) FOR(t, depth)
            store(packed + t * filters + o, 1, filters - o, load(weights + (k * filters + o) * depth + l.sources[t], depth, filters - o));
        const float *start = biases ? biases + k * filters : packed + depth * filters;
        for (int64_t b = 0; b < s->samples; b += l.pictures) {
            const int64_t count = s->samples - b < l.pictures ? s->samples - b : l.pictures;
            FOR(p, count) load_picture(s, &l.f, p, x + k * s->steps[0] + (b + p) * s->steps[1]);
            float *result = at[0] + (k * s->samples + b) * l.f.windows * filters;
            add_product((Product){result, l.f.picture, packed, l.rows, l.f.window, l.taps, count * l.f.windows, depth, filters, filters, start, l.f.run % RUN == 0});
        }
    }
    free(l.f.window), free(l.f.picture), free(l.taps), free(packed);
    return failed ? NO_MEMORY : DONE;
}

/* From the `gradient` of `result`, fills those of the weights and, unless they are null, of the biases and the input. */
KERNEL int convolve_backward(const Instruction *i, float **at) {
    const Shape *s = (const Shape *)i->size;
    const Layer l = layer_of(s);
    const int64_t filters = s->filters, depth = l.depth;
    float *of_weights = at[0], *of_biases = at[1], *of_x = at[2];
    const float *gradient = at[3], *x = at[4], *weights = at[5];
    float *sums = zeros(2 * depth * filters), *packed = sums + depth * filters;
    int failed = !(l.f.window && l.f.picture && l.taps && sums);
    if (!failed) FOR(k, s->clients) {
        if (of_x) FOR(o, filters) FOR(t, depth) packed[o * depth + t] = weights[(k * filters + o) * depth + l.sources[t]];
        if (of_biases) memset(of_biases + k * filters, 0, 4 * filters);
        if (k) memset(sums, 0, 4 * depth * filters);
        for (int64_t b = 0; b < s->samples; b += l.pictures) {
            const int64_t count = s->samples - b < l.pictures ? s->samples - b : l.pictures, pixels = count * l.f.windows;
            if (of_x) memset(l.f.picture, 0, 4 * count * l.f.size);
            FOR(p, count) load_picture(s, &l.f, p, x + k * s->steps[0] + (b + p) * s->steps[1]);
            add_product((Product){sums, l.f.picture, gradient, l.rows, l.taps, l.f.window, depth, pixels, filters, filters, NULL, 0, l.f.run % RUN == 0});
            if (of_biases) for (int64_t o = 0; o < filters; o += LANES) {
                vector total = load(of_biases + k * filters + o, 1, filters - o);
                FOR(p, pixels) total += load(gradient + p * filters + o, 1, filters - o);
                store(of_biases + k * filters + o, 1, filters - o, total);
            }
            if (of_x) { /* The frame now takes the pictures' gradient. */
                memset(l.f.picture, 0, 4 * count * l.f.size);
                FOR(y, s->filter_height) add_product((Product){l.f.picture + y * l.f.line, gradient, packed + y * l.f.run,
                                                               l.f.window, l.rows, l.numbers, pixels, filters, l.f.run, depth});
                FOR(p, count) of_x = store_picture(s, &l.f, l.f.picture + p * l.f.size, of_x);
            }
            gradient += pixels * filters;
        }
        FOR(o, filters) FOR(t, depth) of_weights[(k * filters + o) * depth + l.sources[t]] = sums[t * filters + o];
    }
    free(l.f.window), free(l.f.picture), free(l.taps), free(sums);
    return failed ? NO_MEMORY : DONE;
}
