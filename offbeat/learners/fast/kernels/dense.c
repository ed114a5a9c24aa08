// A chain of dense layers with ReLUs between them, forward and backward, on torch's own threads.
// A block of rows goes through every layer while it is in one core's cache. The results do not
// depend on the number of threads.

#include <omp.h>
#include <stdlib.h>

#include "product.h"

typedef struct {
    float *data;               // null if the tensor is not wanted
    Size member, copy, row, column;  // strides
} Tensor;

typedef struct {
    Size inputs, outputs;
    Tensor x, weight, bias, weight_gradient, bias_gradient;
} Layer;

// calls.py writes this as a flat table of 64-bit numbers.
typedef struct {
    Size threads, members, copies, rows, length;
    Tensor y;  // the result, or its gradient
    Tensor x_gradient;
    Layer layers[];
} Chain;

// A thread's place: its team takes whole copies of the chain, and it does a part of each.
typedef struct {
    Size team, part, parts, first_copy, end_copy;
} Share;

typedef struct {
    Size start, count;
} Span;

static Size useful_threads(const Chain *chain) {
    Size weights = 0, copies = chain->members * chain->copies;
    for (Size l = 0; l < chain->length; l++) weights += chain->layers[l].inputs * chain->layers[l].outputs;
    Size by_work = 1 + copies * chain->rows * weights / (1 << 21);
    return least(least(chain->threads, by_work), copies * ((least(chain->rows, BLOCK) + 31) / 32));
}

// Spare threads get an empty part: OpenMP would end them if a region asked for fewer.
static Share own_share(const Chain *chain) {
    Size threads = least(useful_threads(chain), omp_get_num_threads()), own = omp_get_thread_num();
    Size copies = chain->members * chain->copies, teams = threads;
    while (threads % teams || copies % teams) teams--;  // equal loads, so that all meet at each barrier
    Size parts = threads / teams, team = own / parts, each = copies / teams;
    if (own >= threads) return (Share){0, parts, parts, 0, each};
    return (Share){team, own % parts, parts, team * each, (team + 1) * each};
}

static Span own_span(Share share, Size total, Size unit) {
    Size units = (total + unit - 1) / unit, start = least(total, units * share.part / share.parts * unit);
    return (Span){start, least(total, units * (share.part + 1) / share.parts * unit) - start};
}

static Matrix of_copy(const Chain *chain, Tensor t, Size copy) {
    return (Matrix){t.data + copy / chain->copies * t.member + copy % chain->copies * t.copy, t.row, t.column};
}

int forward(const Chain *chain) {
#pragma omp parallel num_threads(chain->threads) if (useful_threads(chain) > 1)
    {
        Share share = own_share(chain);
        Span own = own_span(share, chain->rows, 1);
        for (Size copy = share.first_copy; copy < share.end_copy; copy++)
            for (Size top = own.start, end = top + own.count; top < end; top += BLOCK)
                for (Size l = 0; l < chain->length; l++) {
                    const Layer *layer = &chain->layers[l];
                    int is_hidden = l + 1 < chain->length;
                    product(from(of_copy(chain, layer->x, copy), top, 0), of_copy(chain, layer->weight, copy),
                            from(of_copy(chain, is_hidden ? layer[1].x : chain->y, copy), top, 0),
                            least(BLOCK, end - top), layer->inputs, layer->outputs,
                            (Finish){.rectifies = is_hidden, .bias = of_copy(chain, layer->bias, copy).data});
                }
    }
    return 0;
}

// From the gradient of the last layer's output to those of the earlier ones, and of the input.
static void pass_back(const Chain *chain, Size copy, Size top, Span rows, const Matrix *deltas) {
    for (Size l = chain->length - 1; l > 0 || (l == 0 && chain->x_gradient.data); l--) {
        const Layer *layer = &chain->layers[l];
        Matrix target = l ? deltas[l - 1] : from(of_copy(chain, chain->x_gradient, copy), top, 0);
        Finish finish = {0};
        if (l) finish.gate = from(of_copy(chain, layer->x, copy), top + rows.start, 0);
        product(from(deltas[l], rows.start, 0), transposed(of_copy(chain, layer->weight, copy)),
                from(target, rows.start, 0), rows.count, layer->outputs, layer->inputs, finish);
    }
}

static void add_gradients(const Chain *chain, const Layer *layer, Share share, Size copy, Size top, Size rows,
                          Matrix delta) {
    Span inputs = {0, layer->inputs}, outputs = own_span(share, layer->outputs, PANEL);
    float *bias = of_copy(chain, layer->bias_gradient, copy).data + outputs.start;
    for (Size j = 0; j < outputs.count; j += LANES) {
        Size count = outputs.count - j;
        Vector sum = {0};
        for (Size i = 0; i < rows; i++) sum += load(at(delta, i, outputs.start + j), count);
        store(bias + j, top ? sum + load(bias + j, count) : sum, count);
    }
    if (layer->outputs < share.parts * PANEL) {
        inputs = own_span(share, layer->inputs, TILE_ROWS);
        outputs = (Span){0, layer->outputs};
    }
    product(transposed(from(of_copy(chain, layer->x, copy), top, inputs.start)), from(delta, 0, outputs.start),
            from(of_copy(chain, layer->weight_gradient, copy), inputs.start, outputs.start), inputs.count, rows,
            outputs.count, (Finish){.accumulates = top > 0});
}

int backward(const Chain *chain) {
    Size threads = useful_threads(chain), offsets[chain->length], width = LANES;
    for (Size l = 0; l < chain->length; l++) {
        offsets[l] = width - LANES;
        width += l + 1 < chain->length ? (chain->layers[l].outputs + LANES - 1) / LANES * LANES : 0;
    }
    Vector *scratch = aligned_alloc(sizeof(Vector), threads * BLOCK * width * sizeof(float));
    if (!scratch) return 1;
#pragma omp parallel num_threads(chain->threads) if (threads > 1)
    {
        Share share = own_share(chain);
        Matrix deltas[chain->length];  // of a block of rows: the gradient of each layer's output
        for (Size l = 0; l < chain->length; l++)
            deltas[l] = (Matrix){(float *)scratch + share.team * BLOCK * width + offsets[l], width, 1};
        for (Size copy = share.first_copy; copy < share.end_copy; copy++)
            for (Size top = 0; top < chain->rows; top += BLOCK) {
                Size rows = least(BLOCK, chain->rows - top);
                deltas[chain->length - 1] = from(of_copy(chain, chain->y, copy), top, 0);
                pass_back(chain, copy, top, own_span(share, rows, 1), deltas);
                if (share.parts > 1) {
#pragma omp barrier
                }
                for (Size l = 0; l < chain->length && chain->layers[l].weight_gradient.data; l++)
                    add_gradients(chain, &chain->layers[l], share, copy, top, rows, deltas[l]);
                if (share.parts > 1) {
#pragma omp barrier
                }
            }
    }
    free(scratch);
    return 0;
}
