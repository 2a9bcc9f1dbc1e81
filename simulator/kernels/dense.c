/* All the local steps of a chain of dense layers, under cross-entropy and SGD.
 *
 * Clients go one after another, so that a client's weights stay in the cache from its first step to its last. A
 * gradient is never stored: each tile of it goes from the registers into the weights.
 */

#include <math.h>

#include "products.h"

enum { NONE, RELU, TANH, SIGMOID };

/* A weight matrix, or a bias as one row. */
typedef struct {
    int64_t rows, columns, is_trained;
    const float *start, *offset;       /* For each client. The offset is added to the gradient; it may be null. */
    int64_t start_step, offset_step;   /* From one client to the next; 0 if they share it. */
    float *trained;                    /* [clients, rows, columns] */
    float *now, *velocity, *offset_now; /* Of the client at hand, padded. */
    double decay;
} Parameter;

typedef struct {
    Parameter weight, bias; /* The bias has no rows if there is none. */
    int64_t activation;
    float *input, *output, *of_output; /* For the batch at hand, padded. The output is the next layer's input. */
} Layer;

typedef struct {
    double lr, momentum, label_smoothing;
    int64_t nesterov;
} Settings;

static inline int64_t padded(int64_t columns) { return round_up(columns, COLUMNS); }

/* Into a padded matrix. Its padding is cleared too, so that a client that has diverged leaves nothing behind. */
static void load(float *to, const float *from, int64_t rows, int64_t columns) {
    const int64_t stride = padded(columns);
    FOR(r, rows) {
        memcpy(to + r * stride, from + r * columns, 4 * columns);
        memset(to + r * stride + columns, 0, 4 * (stride - columns));
    }
    memset(to + rows * stride, 0, 4 * (round_up(rows, ROWS) - rows) * stride);
}

static void begin(const Parameter *p, int64_t client) {
    if (!p->rows) return;
    load(p->now, p->start + client * p->start_step, p->rows, p->columns);
    if (p->offset) load(p->offset_now, p->offset + client * p->offset_step, p->rows, p->columns);
    if (p->velocity) memset(p->velocity, 0, 4 * round_up(p->rows, ROWS) * padded(p->columns));
}

static void end(const Parameter *p, int64_t client) {
    const int64_t n = p->columns;
    FOR(r, p->rows) memcpy(p->trained + (client * p->rows + r) * n, p->now + r * padded(n), 4 * n);
}

/* A step on the gradient whose row r is the sum over the samples b of left[b * a_sample + r] * right[b]. */
KERNEL static void descend(const Parameter *p, const Settings *s, int64_t samples, const float *left, int64_t a_sample,
                           const float *right) {
    const float lr = s->lr, momentum = s->momentum, decay = p->decay, *offset = p->offset ? p->offset_now : NULL;
    const int64_t stride = padded(p->columns), nesterov = s->nesterov, rows = p->is_trained ? p->rows : 0;
    float *now = p->now, *velocity = p->velocity;
    for (int64_t row = 0; row < rows; row += ROWS) for (int64_t column = 0; column < stride; column += COLUMNS) {
        vector tile[ROWS][VECTORS];
        sum_rows(tile, samples, left + row, 1, a_sample, right + column, stride);
#define OVER_TILE(statement) EACH(r, ROWS) EACH(v, VECTORS) { int64_t at = (row + r) * stride + column + v * LANES; statement; }
        if (decay) OVER_TILE(tile[r][v] += decay * AT(now + at))
        if (offset) OVER_TILE(tile[r][v] += AT(offset + at))
        if (velocity && nesterov) OVER_TILE(tile[r][v] += momentum * (AT(velocity + at) = momentum * AT(velocity + at) + tile[r][v]))
        else if (velocity) OVER_TILE(tile[r][v] = AT(velocity + at) = momentum * AT(velocity + at) + tile[r][v])
        OVER_TILE(AT(now + at) -= lr * tile[r][v])
    }
}

KERNEL static void forward(const Layer *l, int64_t samples) {
    const int64_t outputs = l->weight.rows, stride = padded(outputs);
    memset(l->output, 0, 4 * samples * stride);
    apply_matrix(l->output, stride, l->input, l->weight.now, samples, outputs, padded(l->weight.columns));
    FOR(b, samples) {
        float *y = l->output + b * stride;
        if (l->bias.rows) FOR(o, stride) y[o] += l->bias.now[o];
        if (l->activation == RELU) FOR(o, stride) y[o] = y[o] < 0 ? 0 : y[o];
        if (l->activation == TANH) FOR(o, outputs) y[o] = tanhf(y[o]);
        if (l->activation == SIGMOID) FOR(o, outputs) y[o] = 1 / (1 + expf(-y[o]));
    }
}

/* Gives the gradient of its input to `of_input`, unless that is null, and then takes its step. */
KERNEL static void backward(const Layer *l, const Settings *s, int64_t samples, float *of_input) {
    static const float first_row[ROWS] = {1};
    const int64_t stride = padded(l->weight.rows), inputs = padded(l->weight.columns), n = samples * stride;
    float *g = l->of_output, *y = l->output;
    if (l->activation == RELU) FOR(i, n) g[i] = y[i] <= 0 ? 0 : g[i];
    if (l->activation == TANH) FOR(i, n) g[i] *= 1 - y[i] * y[i];
    if (l->activation == SIGMOID) FOR(i, n) g[i] *= y[i] * (1 - y[i]);
    if (of_input) for (int64_t b = 0; b < samples; b += ROWS) for (int64_t i = 0; i < inputs; i += COLUMNS) {
        vector tile[ROWS][VECTORS];
        sum_rows(tile, l->weight.rows, g + b * stride, stride, 1, l->weight.now + i, inputs);
        EACH(r, ROWS) EACH(v, VECTORS) AT(of_input + (b + r) * inputs + i + v * LANES) = tile[r][v];
    }
    descend(&l->weight, s, samples, g, stride, l->input);
    descend(&l->bias, s, samples, first_row, 0, g);
}

/* One sample's loss. Its gradient, times `share`, goes to `g`. */
KERNEL static float cross_entropy(const float *y, float *g, int64_t classes, int64_t label, float share, float smoothing) {
    float top = y[0], total = 0, mean = 0;
    FOR(c, classes) top = y[c] > top ? y[c] : top;
    FOR(c, classes) total += g[c] = expf(y[c] - top), mean += (y[c] - top) / classes;
    FOR(c, classes) g[c] = share * (g[c] / total - smoothing / classes - (c == label ? 1 - smoothing : 0));
    return logf(total) - (1 - smoothing) * (y[label] - top) - (smoothing ? smoothing * mean : 0);
}

typedef struct {
    int64_t client, samples, is_first, is_last;
} Step;

/* Takes `count` steps, which come client by client. `x`, `labels`, `shares` and `losses` have `width` samples for each.
 * A client's steps may be spread over several calls. */
KERNEL int train_dense(const Layer *layers, int64_t depth, const Settings *s, const Step *steps, int64_t count,
                       int64_t width, const float *x, const int64_t *labels, const float *shares, float *losses) {
    const Layer *last = layers + depth - 1;
    const int64_t features = layers->weight.columns, classes = last->weight.rows;
    FOR(e, count) {
        const Step step = steps[e];
        if (step.is_first) FOR(l, depth) begin(&layers[l].weight, step.client), begin(&layers[l].bias, step.client);
        load(layers->input, x + e * width * features, step.samples, features);
        FOR(l, depth) forward(layers + l, step.samples);
        FOR(b, step.samples) {
            int64_t row = b * padded(classes), at = e * width + b;
            if (labels[at] < 0 || labels[at] >= classes) return 2;
            losses[at] = cross_entropy(last->output + row, last->of_output + row, classes, labels[at], shares[at], s->label_smoothing);
        }
        for (int64_t l = depth - 1; l >= 0; l--) backward(layers + l, s, step.samples, l ? layers[l - 1].of_output : NULL);
        if (step.is_last) FOR(l, depth) end(&layers[l].weight, step.client), end(&layers[l].bias, step.client);
    }
    return 0;
}
