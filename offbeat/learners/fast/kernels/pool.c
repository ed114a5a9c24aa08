#define _GNU_SOURCE
#include "pool.h"

#include <limits.h>
#include <linux/futex.h>
#include <omp.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
#include <xmmintrin.h>

enum { MOST_THREADS = 256 };
// Nanoseconds. A helper outlasts the Python between two calls, and the caller an uneven task.
enum { HELPER_PATIENCE = 300000, CALLER_PATIENCE = 60000 };

// It also says who may take them. A helper that is late for one job could otherwise join the next
// under a number that has no place there, or that one of torch's threads has.
typedef union {
    struct { uint64_t first : 24, end : 24, threads : 15, is_torchs : 1; };
    uint64_t bits;
} Left;

static struct {
    // The tasks that each thread has yet to begin, as a `Left`.
    struct { _Alignas(128) _Atomic uint64_t bits; } left[MOST_THREADS];
    _Alignas(128) _Atomic int round, sleepers, threads, caller_core;
    _Alignas(128) _Atomic int unfinished, is_caller_asleep;
    Task task;  // these two hold for as long as a task is unfinished
    const void *job;
    int helpers;
    atomic_flag is_taken;
} pool = {.is_taken = ATOMIC_FLAG_INIT};

static void futex(_Atomic int *word, int operation, int value) { syscall(SYS_futex, word, operation, value, 0, 0, 0); }

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

// A thread takes its own tasks from the front, and another's from the back.
static int64_t claim(int thread, int is_torchs, int owner) {
    Left left = {.bits = pool.left[owner].bits};
    while (left.first < left.end && thread < left.threads && is_torchs == left.is_torchs) {
        Left rest = left;
        int64_t index = thread == owner ? rest.first++ : --rest.end;
        if (atomic_compare_exchange_weak(&pool.left[owner].bits, &left.bits, rest.bits)) return index;
    }
    return -1;
}

static void work(int thread, int is_torchs, int threads) {
    for (int step = 0; step < threads; step++)
        for (int64_t index; (index = claim(thread, is_torchs, (thread + step) % threads)) >= 0;) {
            pool.task(pool.job, index, thread);
            if (atomic_fetch_sub(&pool.unfinished, 1) == 1 && pool.is_caller_asleep)
                futex(&pool.unfinished, FUTEX_WAKE_PRIVATE, 1);
        }
}

static void *help(void *number) {
    int thread = (intptr_t)number;
    for (int seen = 0;;) {
        int64_t until = now() + HELPER_PATIENCE;
        // On the caller's own core, spinning would only keep the caller from it.
        while (pool.round == seen && now() < until && sched_getcpu() != pool.caller_core) _mm_pause();
        if (pool.round == seen) {
            pool.sleepers++;
            futex(&pool.round, FUTEX_WAIT_PRIVATE, seen);
            pool.sleepers--;
        }
        seen = pool.round;
        int threads = pool.threads;
        if (thread < threads) work(thread, 0, threads);
    }
    return 0;
}

static void forget_helpers(void) {  // a forked process has none of them
    pool.helpers = pool.sleepers = 0;
    atomic_flag_clear(&pool.is_taken);
}

static void hire(int wanted) {
    sigset_t all, before;  // signals are for Python's threads
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (!pool.helpers) pthread_atfork(0, 0, forget_helpers);
    for (pthread_t helper; pool.helpers < wanted; pool.helpers++)
        if (!pthread_create(&helper, 0, help, (void *)(intptr_t)(pool.helpers + 1))) pthread_detach(helper);
    pthread_sigmask(SIG_SETMASK, &before, 0);
}

void run_tasks(int64_t threads, Task task, const void *job, int64_t count) {
    threads = threads < MOST_THREADS ? threads : MOST_THREADS;
    if (threads < 2 || count < 2 || count >> 24 || atomic_flag_test_and_set(&pool.is_taken)) {
        for (int64_t index = 0; index < count; index++) task(job, index, 0);
        return;
    }
    pool.task = task, pool.job = job, pool.unfinished = count, pool.threads = threads;
    int is_torchs = omp_get_max_threads() > 1;  // its threads are awake, and helpers would only fight them
    for (int64_t each = 0; each < threads; each++)
        pool.left[each].bits = (Left){{each * count / threads, (each + 1) * count / threads, threads, is_torchs}}.bits;
    if (is_torchs) {
#pragma omp parallel
        if (omp_get_thread_num() < threads) work(omp_get_thread_num(), 1, threads);
    } else {
        if (pool.helpers < threads - 1) hire(threads - 1);
        pool.caller_core = sched_getcpu();
        pool.round++;
        if (pool.sleepers) futex(&pool.round, FUTEX_WAKE_PRIVATE, INT_MAX);
        work(0, 0, threads);
    }
    for (int64_t until = now() + CALLER_PATIENCE; pool.unfinished && now() < until;) _mm_pause();
    pool.is_caller_asleep = 1;
    for (int unfinished; (unfinished = pool.unfinished);) futex(&pool.unfinished, FUTEX_WAIT_PRIVATE, unfinished);
    pool.is_caller_asleep = 0;
    atomic_flag_clear(&pool.is_taken);
}

// For this thread alone. Torch's own setter would also empty its caches. It returns the count before.
int swap_torch_threads(int threads) {
    int before = omp_get_max_threads();
    omp_set_num_threads(threads);
    return before;
}
