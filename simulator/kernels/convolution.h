/* What the kernels for convolutions share. */

#include "program.h"

typedef struct {
    int64_t clients, samples, channels, height, width;
    int64_t steps[5]; /* The strides of the input, along those axes. */
    int64_t filters, filter_height, filter_width, stride_y, stride_x, padding_y, padding_x;
    int64_t result_height, result_width;
} Shape;

/* result[places[r] + c] += the sum over d of left[rows[r] + taps[d]] * right[d][c]. */
typedef struct {
    float *result;
    const float *left, *right;
    const int32_t *places, *rows, *taps;
    int64_t count, depth, columns, down; /* Of rows, taps and columns; and from one of right's rows to the next. */
    const float *start;                  /* Unless it is null: what each row of the result is set to first. */
    int has_runs_of_taps, has_runs_of_rows; /* Whether they come in runs of RUN that lie side by side. */
} Product;

enum { RUN = 8 };

__attribute__((visibility("hidden"))) KERNEL void add_product(Product p);
