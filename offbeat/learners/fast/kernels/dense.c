// A chain of dense layers with ReLUs between them, forward and backward.
// A block of rows goes through every layer while it is in one core's cache. The results do not
// depend on the number of threads.

#include <stdlib.h>

#include "pool.h"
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

// A task is one of the `parts` of one copy of the chain.
typedef struct {
    Size part, parts;
} Share;

typedef struct {
    Size start, count;
} Span;

typedef struct {
    const Chain *chain;
    Size threads, copies, parts;
    Size top, width;  // going backward: the block of rows, and the numbers a row has in `scratch`
    float *scratch;
} Job;

static Job job_for(const Chain *chain) {
    Size weights = 0, copies = chain->members * chain->copies, parts = 1;
    for (Size l = 0; l < chain->length; l++) weights += chain->layers[l].inputs * chain->layers[l].outputs;
    Size by_work = 1 + copies * chain->rows * weights / (1 << 21), most_parts = (least(chain->rows, BLOCK) + 31) / 32;
    Size threads = least(least(chain->threads, by_work), copies * most_parts);
    // Each part packs the weights anew, so there are only as many as it takes to even out the loads.
    while (copies * parts % threads && copies * parts < 4 * threads && parts < most_parts) parts++;
    return (Job){chain, threads, copies, parts};
}

static Span own_span(Share share, Size total, Size unit) {
    Size units = (total + unit - 1) / unit, start = least(total, units * share.part / share.parts * unit);
    return (Span){start, least(total, units * (share.part + 1) / share.parts * unit) - start};
}

static Matrix of_copy(const Chain *chain, Tensor t, Size copy) {
    return (Matrix){t.data + copy / chain->copies * t.member + copy % chain->copies * t.copy, t.row, t.column};
}

static void forward_task(const void *given, Size index, Size thread) {
    const Job *job = given;
    const Chain *chain = job->chain;
    Size copy = index / job->parts;
    Span own = own_span((Share){index % job->parts, job->parts}, chain->rows, 1);
    for (Size top = own.start, end = top + own.count; top < end; top += BLOCK)
        for (Size l = 0; l < chain->length; l++) {
            const Layer *layer = &chain->layers[l];
            int is_hidden = l + 1 < chain->length;
            product(from(of_copy(chain, layer->x, copy), top, 0), of_copy(chain, layer->weight, copy),
                    from(of_copy(chain, is_hidden ? layer[1].x : chain->y, copy), top, 0), least(BLOCK, end - top),
                    layer->inputs, layer->outputs,
                    (Finish){.rectifies = is_hidden, .bias = of_copy(chain, layer->bias, copy).data});
        }
}

int forward(const Chain *chain) {
    Job job = job_for(chain);
    run_tasks(job.threads, forward_task, &job, job.copies * job.parts);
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

static Size padded(Size count) { return (count + LANES - 1) / LANES * LANES; }

enum { PASS_BACK = 1, ADD_GRADIENTS = 2 };

// One block of rows. The gradient of each layer's output is kept in the `slot`th piece of scratch.
static void backward_block(const Job *job, int stages, Size index, Size slot, Size top) {
    const Chain *chain = job->chain;
    Share share = {index % job->parts, job->parts};
    Size copy = index / job->parts, rows = least(BLOCK, chain->rows - top);
    Matrix deltas[chain->length];
    for (Size l = 0, offset = slot * BLOCK * job->width; l < chain->length; offset += padded(chain->layers[l++].outputs))
        deltas[l] = (Matrix){job->scratch + offset, job->width, 1};
    deltas[chain->length - 1] = from(of_copy(chain, chain->y, copy), top, 0);
    if (stages & PASS_BACK) pass_back(chain, copy, top, own_span(share, rows, 1), deltas);
    for (Size l = 0; stages & ADD_GRADIENTS && l < chain->length && chain->layers[l].weight_gradient.data; l++)
        add_gradients(chain, &chain->layers[l], share, copy, top, rows, deltas[l]);
}

static void whole_copy_task(const void *given, Size index, Size thread) {
    const Job *job = given;
    for (Size top = 0; top < job->chain->rows; top += BLOCK)
        backward_block(job, PASS_BACK | ADD_GRADIENTS, index, thread, top);
}

static void pass_back_task(const void *given, Size index, Size thread) {
    const Job *job = given;
    backward_block(job, PASS_BACK, index, index / job->parts, job->top);
}

static void add_gradients_task(const void *given, Size index, Size thread) {
    const Job *job = given;
    backward_block(job, ADD_GRADIENTS, index, index / job->parts, job->top);
}

int backward(const Chain *chain) {
    Job job = job_for(chain);
    job.width = LANES;
    for (Size l = 0; l + 1 < chain->length; l++) job.width += padded(chain->layers[l].outputs);
    Size slots = job.parts == 1 ? job.threads : job.copies, tasks = job.copies * job.parts;
    if (!(job.scratch = aligned_alloc(sizeof(Vector), slots * BLOCK * job.width * sizeof(float)))) return 1;
    if (job.parts == 1) run_tasks(job.threads, whole_copy_task, &job, tasks);
    for (; job.parts > 1 && job.top < chain->rows; job.top += BLOCK) {
        run_tasks(job.threads, pass_back_task, &job, tasks);
        if (chain->layers[0].weight_gradient.data) run_tasks(job.threads, add_gradients_task, &job, tasks);
    }
    free(job.scratch);
    return 0;
}
