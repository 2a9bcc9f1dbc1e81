/* Tiles of matrix products in which one side is thin: a batch. Rows are padded with zeros to whole tiles. */

#include "vectors.h"

enum { ROWS = LANES == 16 ? 8 : 4, COLUMNS = 16, VECTORS = COLUMNS / LANES, PAIR = 2 };

/* tile[r] = the sum over d of left[r * a_row + d * a_term] * right[d * stride ...]. */
INLINE void sum_rows(vector tile[ROWS][VECTORS], int64_t terms, const float *left, int64_t a_row, int64_t a_term,
                     const float *right, int64_t stride) {
    EACH(r, ROWS) EACH(v, VECTORS) tile[r][v] = (vector){0};
    FOR(d, terms) EACH(r, ROWS) EACH(v, VECTORS)
        tile[r][v] += left[r * a_row + d * a_term] * AT(right + d * stride + v * LANES);
}

/* y [samples, outputs] = x [samples, inputs] times the transpose of w [outputs, inputs]. */
INLINE void apply_matrix(float *y, int64_t y_stride, const float *x, const float *w, int64_t samples, int64_t outputs,
                         int64_t inputs) {
    for (int64_t o = 0; o < outputs; o += ROWS) for (int64_t b = 0; b < samples; b += PAIR) {
        vector tile[PAIR][ROWS] = {0};
        for (int64_t i = 0; i < inputs; i += LANES) EACH(r, ROWS) {
            vector weights = AT(w + (o + r) * inputs + i);
            __asm__("" : IN_REGISTER(weights)); /* Or it is loaded for each sample. */
            EACH(p, PAIR) tile[p][r] += AT(x + (b + p) * inputs + i) * weights;
        }
        EACH(p, PAIR) EACH(r, ROWS) y[(b + p) * y_stride + o + r] = sum_of(tile[p][r]);
    }
}
