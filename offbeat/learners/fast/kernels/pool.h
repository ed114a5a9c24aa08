// Threads that share a machine. The caller works too, and takes any task that no helper has begun.
// Nobody spins for long, and a waiting caller leaves its core to the helper that it waits for.

#include <stdint.h>

typedef void (*Task)(const void *job, int64_t index, int64_t thread);

// Each task runs once, on some thread numbered below `threads`. Neighbours tend to share a thread.
void run_tasks(int64_t threads, Task task, const void *job, int64_t count);
