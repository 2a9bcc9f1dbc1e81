/* A 3x3 convolution of stride 1 by Winograd's F(4x4, 3x3), with a quarter of the multiplications (Lavin and Gray,
 * arXiv 1509.09308). A tile of 4x4 outputs is A [(G w G') * (B x B')] A', and the sum over channels makes a matrix product of
 * each of those 36 entries. The backward pass takes the same way back. Channels and filters fill whole vectors. */

#include "convolution.h"

typedef float Matrix[6][6];
static const Matrix B = {{4, 0, -5, 0, 1, 0}, {0, -4, -4, 1, 1, 0}, {0, 4, -4, -1, 1, 0}, {0, -2, -1, 2, 1, 0}, {0, 2, -1, -2, 1, 0}, {0, 4, 0, -5, 0, 1}};
static const Matrix G = {{1 / 4.f}, {-1 / 6.f, -1 / 6.f, -1 / 6.f}, {-1 / 6.f, 1 / 6.f, -1 / 6.f}, {1 / 24.f, 1 / 12.f, 1 / 6.f}, {1 / 24.f, -1 / 12.f, 1 / 6.f}, {0, 0, 1}};
static const Matrix A = {{1, 1, 1, 1, 1, 0}, {0, 1, -1, 2, -2, 0}, {0, 1, 1, 4, 4, 0}, {0, 1, -1, 8, -8, 1}};
enum { TILES = 40, ENTRIES = 36 };

/* M t M' in place, for a square `t` of side `from`, which gets the side `to`. If it is `turned`, M' t M. */
INLINE void transform(vector t[6][6], const Matrix m, const int turned, const int from, const int to) {
    vector half[6][6];
#define COMBINE(result, source) { \
        result = -splat(0); \
        EACH(k, from) if (turned ? m[k][r] : m[r][k]) result += (turned ? m[k][r] : m[r][k]) * source; }
    EACH(c, from) EACH(r, to) COMBINE(half[r][c], t[k][c])
    EACH(c, to) EACH(r, to) COMBINE(t[c][r], half[c][k])
}

/* Pictures with their channels innermost, whose tiles begin this far outside them. */
typedef struct {
    float *at;
    int64_t height, width, channels, a_sample, a_line, a_pixel, above, before;
} Pictures;

/* For each of the 36 entries, a matrix of some rows. */
typedef struct {
    float *at;
    int64_t columns, size;
} Stack;

#define ENTRY(stack, r, c, row, column) AT((stack).at + (r * 6 + c) * (stack).size + (row) * (stack).columns + (column))

/* Between `count` tiles of the pictures, of this `side`, and the rows of a stack. On the way `back`, tiles of side 6 add up. */
INLINE void move_tiles(const Shape *s, Pictures p, Stack stack, int64_t first, int64_t count, const int side, const int back) {
    const int64_t across = (s->result_width + 3) / 4, down = (s->result_height + 3) / 4;
    FOR(row, count) {
        const int64_t tile = first + row, y = tile / across % down * 4 - p.above, x = tile % across * 4 - p.before;
        for (int64_t channel = 0; channel < p.channels; channel += LANES) {
            const int64_t corner = tile / across / down * p.a_sample + y * p.a_line + x * p.a_pixel + channel;
            vector t[6][6];
#define IS_INSIDE ((uint64_t)(y + r) < (uint64_t)p.height && (uint64_t)(x + c) < (uint64_t)p.width)
#define PIXEL (p.at + corner + r * p.a_line + c * p.a_pixel)
            if (back) EACH(r, 6) EACH(c, 6) t[r][c] = ENTRY(stack, r, c, row, channel);
            else EACH(r, side) EACH(c, side) t[r][c] = IS_INSIDE ? load(PIXEL, 1, LANES) : splat(0);
            transform(t, side == 6 ? B : A, (side == 6) == back, back ? 6 : side, back ? side : 6);
            if (!back) EACH(r, 6) EACH(c, 6) ENTRY(stack, r, c, row, channel) = t[r][c];
            else EACH(r, side) EACH(c, side) if (IS_INSIDE) AT(PIXEL) = t[r][c] + (side == 6 ? load(PIXEL, 1, LANES) : -splat(0));
        }
    }
}

/* G w G' for so many rows, which lie `a_row` apart in the weights, and whose columns lie `a_column` apart. */
KERNEL static void transform_weights(const float *weights, Stack stack, int64_t rows, int64_t a_row, int64_t a_column) {
    for (int64_t column = 0; column < stack.columns; column += LANES) FOR(row, rows) {
        vector t[6][6];
        EACH(r, 3) EACH(c, 3) t[r][c] = load(weights + row * a_row + column * a_column + r * 3 + c, a_column, LANES);
        transform(t, G, 0, 3, 6);
        EACH(r, 6) EACH(c, 6) ENTRY(stack, r, c, row, column) = t[r][c];
    }
}

/* What both passes need. The matrices of a stack don't lie a power of 2 apart, at which they would share the cache's sets. */
#define PREPARE(stacks) \
    const Shape *s = (const Shape *)i->size; \
    const int64_t channels = s->channels, filters = s->filters, pixels = s->result_height * s->result_width, most = TILES + channels + filters; \
    const int64_t tiles = s->samples * ((s->result_height + 3) / 4) * ((s->result_width + 3) / 4); \
    Stack inputs = {0, channels, TILES * channels + LANES}, outputs = {0, filters, TILES * filters + LANES}; \
    Stack packed = {0, 0, channels * filters + LANES}; \
    int32_t *numbers = zeros(4 * most), *by_channels = numbers + most, *by_filters = by_channels + most; \
    const float *nothing = (float *)(by_filters + most); \
    if (posix_memalign((void **)&inputs.at, 64, 4 * ENTRIES * (inputs.size + outputs.size + stacks * packed.size)) || !numbers) \
        return free(numbers), free(inputs.at), NO_MEMORY; \
    outputs.at = inputs.at + ENTRIES * inputs.size, packed.at = outputs.at + ENTRIES * outputs.size; \
    FOR(n, most) numbers[n] = n, by_channels[n] = n * channels, by_filters[n] = n * filters;
#define X(x) (Pictures){x + k * s->steps[0], s->height, s->width, channels, s->steps[1], s->steps[3], s->steps[4], s->padding_y, s->padding_x}
#define Y(y) (Pictures){y + k * s->samples * pixels * filters, s->result_height, s->result_width, filters, pixels * filters, s->result_width * filters, filters}
#define BLOCKS for (int64_t first = 0, count; count = tiles - first < TILES ? tiles - first : TILES, count > 0; first += TILES)
#define OF(stack) stack.at + e * stack.size

/* As `convolve`, without biases, for an input with its channels innermost. */
KERNEL int winograd(const Instruction *i, float **at) {
    PREPARE(1)
    packed.columns = filters;
    FOR(k, s->clients) {
        transform_weights(at[2] + k * filters * channels * 9, packed, channels, 9, channels * 9);
        BLOCKS {
            move_tiles(s, X(at[1]), inputs, first, count, 6, 0);
            FOR(e, ENTRIES) add_product((Product){OF(outputs), OF(inputs), OF(packed), by_filters, by_channels, numbers, count, channels, filters, filters, nothing, 1});
            move_tiles(s, Y(at[0]), outputs, first, count, 4, 1);
        }
    }
    return free(numbers), free(inputs.at), DONE;
}

KERNEL int winograd_backward(const Instruction *i, float **at) {
    PREPARE(2)
    packed.columns = channels;
    const Stack sums = {packed.at + ENTRIES * packed.size, channels, packed.size};
    const int64_t picture = s->height * s->width * channels;
    FOR(k, s->clients) {
        Pictures of_x = X(at[4]);
        if (at[2]) {
            transform_weights(at[5] + k * filters * channels * 9, packed, filters, channels * 9, 9);
            of_x.at = memset(at[2] + k * s->samples * picture, 0, 4 * s->samples * picture);
            of_x.a_sample = picture, of_x.a_line = s->width * channels, of_x.a_pixel = channels;
        }
        BLOCKS {
            move_tiles(s, X(at[4]), inputs, first, count, 6, 0), move_tiles(s, Y(at[3]), outputs, first, count, 4, 0);
            FOR(e, ENTRIES) {
                add_product((Product){OF(sums), OF(outputs), OF(inputs), by_channels, numbers, by_filters, filters, count, channels, channels, first ? NULL : nothing, 0, 1});
                if (at[2]) add_product((Product){OF(inputs), OF(outputs), OF(packed), by_channels, by_filters, numbers, count, filters, channels, channels, nothing, 1});
            }
            if (at[2]) move_tiles(s, of_x, inputs, first, count, 6, 1);
        }
        FOR(o, filters) for (int64_t channel = 0; channel < channels; channel += LANES) {
            vector t[6][6];
            EACH(r, 6) EACH(c, 6) t[r][c] = ENTRY(sums, r, c, o, channel);
            transform(t, G, 1, 6, 3);
            EACH(r, 3) EACH(c, 3) store(at[0] + ((k * filters + o) * channels + channel) * 9 + r * 3 + c, 9, LANES, t[r][c]);
        }
    }
    return free(numbers), free(inputs.at), DONE;
}
