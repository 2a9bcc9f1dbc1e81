/* Matrix products: result = alpha * left @ right + beta * base + gamma * addend, for a batch of them. With a client's few samples on
 * one side they are thin, where a BLAS spends most of its time on packing the other. */

#include "program.h"

enum { ROWS = 5, VECTORS = LANES == 16 ? 4 : 2, COLUMNS = VECTORS * LANES, DEPTH = 512, THIN = 32 };

typedef struct {
    float *at;
    int64_t down, right; /* The strides. */
} Matrix;

typedef struct {
    Matrix result, left, right, base, addend;
    float alpha, beta, gamma;
    int64_t rows, columns, depth;
} Product;

#define ENTRY(matrix, row, column) ((matrix).at + (row) * (matrix).down + (column) * (matrix).right)

/* Some rows and vectors of the result, from a `panel` of right's columns without gaps. A vector has `count` lanes. Rows
 * past the last one repeat it. */
INLINE void tile(const Product *p, int64_t row, int64_t column, const float *panel, int64_t down, const int vectors, int64_t count) {
    const int64_t step = p->left.right;
    int64_t rows[ROWS];
    const float *left[ROWS];
    vector sums[ROWS][VECTORS] = {0};
    EACH(r, ROWS) rows[r] = row + r < p->rows ? row + r : p->rows - 1, left[r] = ENTRY(p->left, rows[r], 0);
    FOR(d, p->depth) {
        vector right[VECTORS];
        EACH(v, vectors) right[v] = load(panel + d * down + v * LANES, 1, count);
        EACH(r, ROWS) EACH(v, vectors) sums[r][v] += left[r][d * step] * right[v];
    }
#define OVER_TILE EACH(r, ROWS) EACH(v, vectors)
#define ADD_TO_TILE(factor, m) \
    if (factor && m.right == 1) OVER_TILE sums[r][v] += factor * load(m.at + rows[r] * m.down + column + v * LANES, 1, count); \
    else if (factor) OVER_TILE sums[r][v] += factor * load(ENTRY(m, rows[r], column + v * LANES), m.right, count);
    if (p->alpha != 1) OVER_TILE sums[r][v] *= p->alpha;
    ADD_TO_TILE(p->beta, p->base)
    ADD_TO_TILE(p->gamma, p->addend)
    const Matrix result = p->result;
    OVER_TILE store(result.at + rows[r] * result.down + column + v * LANES, 1, count, sums[r][v]);
}

/* Up to COLUMNS columns of some rows. */
KERNEL static void tiles(const Product *p, int64_t row, int64_t column, const float *panel, int64_t down) {
    const int64_t columns = p->columns - column;
    int64_t done = 0;
    if (columns >= COLUMNS) return tile(p, row, column, panel, down, VECTORS, LANES);
    if (columns >= 2 * LANES) tile(p, row, column, panel, down, 2, LANES), done = 2 * LANES;
    for (; done < columns; done += LANES) tile(p, row, column + done, panel + done, down, 1, columns - done);
}

/* For sides that both run along the depth, as a batch and a layer's weights do. */
KERNEL static void dot_products(const Product *p) {
    const int64_t depth = p->depth, whole = depth / LANES * LANES;
    for (int64_t column = 0; column < p->columns; column += VECTORS) for (int64_t row = 0; row < p->rows; row += ROWS) {
        const float *left[ROWS], *right[VECTORS];
        vector sums[ROWS][VECTORS] = {0};
        EACH(r, ROWS) left[r] = ENTRY(p->left, row + r < p->rows ? row + r : row, 0);
        EACH(c, VECTORS) right[c] = ENTRY(p->right, 0, column + c < p->columns ? column + c : column);
#define ADD(d, count) { \
            vector others[VECTORS]; \
            EACH(c, VECTORS) others[c] = load(right[c] + d, 1, count); \
            EACH(r, ROWS) { \
                vector one = load(left[r] + d, 1, count); \
                __asm__("" : IN_REGISTER(one)); /* Or it is loaded for each column. */ \
                EACH(c, VECTORS) sums[r][c] += one * others[c]; \
            } }
        for (int64_t d = 0; d < whole; d += LANES) ADD(d, LANES)
        if (whole < depth) ADD(whole, depth - whole)
        EACH(r, ROWS) EACH(c, VECTORS) if (row + r < p->rows && column + c < p->columns) {
            float sum = p->alpha * sum_of(sums[r][c]);
            if (p->gamma) sum += p->gamma * *ENTRY(p->addend, row + r, column + c);
            *ENTRY(p->result, row + r, column + c) = p->beta ? sum + p->beta * *ENTRY(p->base, row + r, column + c) : sum;
        }
    }
}

/* Columns that have no gaps themselves are turned four by four. */
INLINE void pack_with_gaps(float *packed, Matrix from, int64_t depth, int64_t columns) {
    typedef float four __attribute__((vector_size(16), aligned(4)));
    const int64_t deep = from.down == 1 ? depth / 4 * 4 : 0, wide = columns / 4 * 4;
    for (int64_t c = 0; c < wide; c += 4) for (int64_t d = 0; d < deep; d += 4) {
        four own[4];
        EACH(k, 4) own[k] = *(const four *)ENTRY(from, d, c + k);
        EACH(k, 4) *(four *)(packed + (d + k) * COLUMNS + c) = (four){own[0][k], own[1][k], own[2][k], own[3][k]};
    }
    FOR(c, columns) for (int64_t d = c < wide ? deep : 0; d < depth; d++) packed[d * COLUMNS + c] = *ENTRY(from, d, c);
}

KERNEL static void multiply(Product p) {
    static _Thread_local float packed[DEPTH * COLUMNS] __attribute__((aligned(64)));
    const int64_t depth = p.depth, has_gaps = p.right.right != 1 && p.columns > 1;
    if (has_gaps && p.rows <= 2 * THIN && depth > THIN && p.left.right == 1 && p.right.down == 1) return dot_products(&p);
    if (!has_gaps && depth <= THIN) { /* A step of SGD: the result is the large one, so it is gone through in order. */
        for (int64_t row = 0; row < p.rows; row += ROWS) for (int64_t column = 0; column < p.columns; column += COLUMNS)
            tiles(&p, row, column, p.right.at + column, p.right.down);
        return;
    }
    const int64_t packs = has_gaps || p.rows > THIN, most = packs ? DEPTH : THIN;
    for (int64_t done = 0; done < depth; done += most) {
        p.depth = depth - done < most ? depth - done : most;
        for (int64_t column = 0; column < p.columns; column += COLUMNS) {
            const int64_t columns = p.columns - column < COLUMNS ? p.columns - column : COLUMNS;
            const float *from = ENTRY(p.right, done, column);
            if (has_gaps) pack_with_gaps(packed, (Matrix){(float *)from, p.right.down, p.right.right}, p.depth, columns);
            else if (packs) FOR(d, p.depth) memcpy(packed + d * COLUMNS, from + d * p.right.down, 4 * columns);
            for (int64_t row = 0; row < p.rows; row += ROWS) tiles(&p, row, column, packs ? packed : from, packs ? COLUMNS : p.right.down);
        }
        p.left.at += most * p.left.right, p.base = p.result, p.beta = 1, p.gamma = 0;
    }
}

/* The operands are [batch, rows, columns], and the result's rows have no gaps. */
KERNEL int product(const Instruction *i, float **at) {
    FOR(b, i->size[0]) {
        Matrix m[5] = {0};
        FOR(o, i->operands) m[o] = (Matrix){at[o] + b * i->operand[o].stride[1], i->operand[o].stride[2], i->operand[o].stride[3]};
        multiply((Product){m[0], m[1], m[2], m[3], m[4], i->alpha, i->beta, i->gamma, i->size[1], i->size[2], i->size[3]});
    }
    return DONE;
}
