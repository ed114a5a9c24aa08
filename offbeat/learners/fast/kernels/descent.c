// AdamW and a target's move, shared out in pieces. Each number's result is its own affair.

#include <math.h>

#include "pool.h"

enum { PIECE = 8192, WORTH_A_THREAD = 4 * PIECE };

typedef struct {
    int64_t count;
    float *weights, *mean, *square;
    const float *given;  // the gradient, or the target's source
    float decay, rate, square_rate, square_kept, correction, eps, step;
} Job;

static void share_out(int64_t threads, Task task, const Job *job) {
    int64_t useful = 1 + job->count / WORTH_A_THREAD;
    run_tasks(threads < useful ? threads : useful, task, job, (job->count + PIECE - 1) / PIECE);
}

static int64_t end_of(const Job *job, int64_t piece) {
    return (piece + 1) * PIECE < job->count ? (piece + 1) * PIECE : job->count;
}

static inline void descend(Job job, int64_t i, float square) {
    float mean = fmaf(job.rate, job.given[i] - job.mean[i], job.mean[i]);
    job.mean[i] = mean, job.square[i] = square;
    job.weights[i] = job.weights[i] * job.decay + job.step * mean / (sqrtf(square) / job.correction + job.eps);
}

// It rounds as torch's kernel does, which treats what is left over from its vectors otherwise.
static void adam_task(const void *given, int64_t piece, int64_t thread) {
    const Job job = *(const Job *)given;
    const float *gradient = job.given;
    int64_t end = end_of(&job, piece), whole = end / 8 * 8;
#pragma omp simd
    for (int64_t i = piece * PIECE; i < whole; i++)
        descend(job, i, fmaf(job.square_rate * gradient[i], gradient[i], job.square[i] * job.square_kept));
    for (int64_t i = whole; i < end; i++)
        descend(job, i, fmaf(job.square[i], job.square_kept, job.square_rate * gradient[i] * gradient[i]));
}

void adam(int64_t threads, int64_t count, float *weights, const float *gradient, float *mean, float *square,
          float *steps, const float *lr, double weight_decay, double eps, double beta1, double beta2) {
    double step = ++*steps;
    Job job = {count, weights, mean, square, gradient, 1 - *lr * weight_decay, 1 - beta1, 1 - beta2, beta2,
               sqrt(1 - pow(beta2, step)), eps, -*lr / (1 - pow(beta1, step))};
    share_out(threads, adam_task, &job);
}

static void follow_task(const void *given, int64_t piece, int64_t thread) {
    const Job job = *(const Job *)given;
    // From the nearer end, as torch does, so that a rate of 1 copies exactly.
    const float *near = job.rate < 0.5f ? job.weights : job.given, rate = job.rate - (job.rate >= 0.5f);
#pragma omp simd
    for (int64_t i = piece * PIECE; i < end_of(&job, piece); i++)
        job.weights[i] = fmaf(rate, job.given[i] - job.weights[i], near[i]);
}

void follow(int64_t threads, int64_t count, float *target, const float *source, double rate) {
    share_out(threads, follow_task, &(Job){.count = count, .weights = target, .given = source, .rate = rate});
}
