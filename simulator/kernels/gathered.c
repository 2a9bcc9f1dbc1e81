/* A matrix product whose left side is gathered through tables of places, as the windows of a picture are. */

#include "convolution.h"

enum { WIDEST = LANES == 16 ? 4 : 2, TALLEST = 10, TAPS_AT_ONCE = 160 };

/* With one vector, every product loads a number. That keeps up only at a constant offset, as within a run. */
INLINE void tiles(const Product *p, int64_t column, const int height, const int vectors, int64_t lanes, const int taps, const int rows) {
    for (int64_t row = 0; row < p->count; row += height) {
        const float *left[TALLEST], *right = p->right + column;
        vector sums[2 * RUN][WIDEST];
        EACH(r, height / rows) left[r] = p->left + p->rows[row + r * rows < p->count ? row + r * rows : row];
        EACH(r, height) EACH(v, vectors) sums[r][v] = splat(0);
        for (int64_t d = 0, last = 0; d < p->depth; d += taps) {
            int64_t tap = p->taps[d];
            if (taps * rows > 1) {
                EACH(r, height / rows) {
                    left[r] += tap - last;
                    __asm__("" : "+r"(left[r]));
                }
                last = tap, tap = 0;
            }
            EACH(t, taps) {
                vector others[WIDEST];
                EACH(v, vectors) others[v] = load(right + v * LANES, 1, lanes);
                EACH(r, height) EACH(v, vectors) sums[r][v] += left[r / rows][tap + t + r % rows] * others[v];
                right += p->down;
            }
        }
        EACH(r, height) if (row + r < p->count) EACH(v, vectors) {
            float *to = p->result + p->places[row + r] + column + v * LANES;
            store(to, 1, lanes, sums[r][v] + load(p->start ? p->start + column + v * LANES : to, 1, lanes));
        }
    }
}

KERNEL void add_product(Product p) {
    const int64_t blocks = (p.depth + TAPS_AT_ONCE - 1) / TAPS_AT_ONCE, most = round_up((p.depth + blocks - 1) / blocks, RUN);
    for (int64_t left = p.depth; left > 0; left -= most, p.taps += most, p.right += most * p.down, p.start = NULL) {
        int64_t done = 0;
        p.depth = left < most ? left : most;
        for (; p.columns - done >= WIDEST * LANES; done += WIDEST * LANES) tiles(&p, done, 6, WIDEST, LANES, 1, 1);
        if (WIDEST > 3 && p.columns - done >= 3 * LANES) tiles(&p, done, 8, WIDEST - 1, LANES, 1, 1), done += 3 * LANES;
        if (WIDEST > 2 && p.columns - done >= 2 * LANES) tiles(&p, done, TALLEST, 2, LANES, 1, 1), done += 2 * LANES;
        if (p.columns - done == LANES && p.has_runs_of_taps) tiles(&p, done, TALLEST, 1, LANES, RUN, 1);
        else if (p.columns - done == LANES && p.has_runs_of_rows) tiles(&p, done, WIDEST / 2 * RUN, 1, LANES, 1, RUN);
        else for (; done < p.columns; done += LANES) tiles(&p, done, TALLEST, 1, p.columns - done, 1, 1);
    }
}
