/* The thread pool. The calling thread runs tasks too, and waits only for those that a worker has claimed, so a busy
 * machine slows a kernel but never stalls it. Workers start at the first job, and again in a forked child. */
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "cpu.h"

/* An idle worker polls this many times, about 0.2 ms, before it sleeps: longer than Python takes between two ops. */
enum { MAX_THREADS = 256, POLLS = 600 };

static struct {
    task_fn *run;
    const void *context;
    float *workspace;
    int64_t count, workspace_floats;
    _Atomic int64_t unclaimed, unfinished;
    _Atomic uint32_t jobs, sleepers;
    int workers;
    bool started;
} pool;

int thread_count(void) {
    static int count;
    if (!count) {
        const char *setting = getenv("MEGAC_NUM_THREADS") ? getenv("MEGAC_NUM_THREADS") : getenv("OMP_NUM_THREADS");
        const long wanted = setting ? strtol(setting, NULL, 10) : 0;
        cpu_set_t allowed;
        const long cores =
            sched_getaffinity(0, sizeof allowed, &allowed) ? sysconf(_SC_NPROCESSORS_ONLN) : CPU_COUNT(&allowed);
        count = (int)mg_min(wanted > 0 ? wanted : mg_max(cores, 1), MAX_THREADS);
    }
    return count;
}

/* A job's fields change only while `unclaimed` is 0, so a thread that has claimed a task may read them. */
static void run_tasks(int thread) {
    int64_t left = atomic_load(&pool.unclaimed);
    while (left > 0) {
        if (!atomic_compare_exchange_weak(&pool.unclaimed, &left, left - 1))
            continue;
        pool.run(pool.context, pool.count - left,
                 pool.workspace ? pool.workspace + thread * pool.workspace_floats : NULL);
        atomic_fetch_sub(&pool.unfinished, 1);
        left = atomic_load(&pool.unclaimed);
    }
}

static void *worker(void *number) {
    for (;;) {
        const uint32_t seen = atomic_load(&pool.jobs);
        run_tasks(*(int *)number);
        for (int poll = 0; poll < POLLS && atomic_load(&pool.jobs) == seen; poll++)
            sched_yield();
        if (atomic_load(&pool.jobs) != seen)
            continue;
        atomic_fetch_add(&pool.sleepers, 1);
        syscall(SYS_futex, &pool.jobs, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
        atomic_fetch_sub(&pool.sleepers, 1);
    }
    return NULL;
}

static void reset_after_fork(void) {
    pool.started = false;
    pool.workers = 0;
    atomic_store(&pool.sleepers, 0);
}

/* Workers block all signals, so that Python's threads get them. If some fail to start, the pool runs with fewer. */
static void start_workers(void) {
    static int numbers[MAX_THREADS];
    static bool has_fork_handler;
    has_fork_handler = has_fork_handler || pthread_atfork(NULL, NULL, reset_after_fork) == 0;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pthread_t thread; pool.workers + 1 < thread_count(); pool.workers++) {
        numbers[pool.workers] = pool.workers + 1;
        if (pthread_create(&thread, NULL, worker, &numbers[pool.workers]))
            break;
        pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pool.started = true;
}

int parallel_for(int64_t count, int64_t workspace_floats, task_fn *run, const void *context) {
    if (count > 1 && !pool.started)
        start_workers();
    const int threads = count > 1 ? pool.workers + 1 : 1;
    workspace_floats = mg_round_up(workspace_floats, 16);
    float *workspace =
        workspace_floats ? core->workspace(core, (size_t)(threads * workspace_floats) * sizeof(float)) : NULL;
    if (workspace_floats && !workspace)
        return -1;
    if (threads == 1) {
        for (int64_t task = 0; task < count; task++)
            run(context, task, workspace);
        return 0;
    }
    pool.run = run;
    pool.context = context;
    pool.workspace = workspace;
    pool.count = count;
    pool.workspace_floats = workspace_floats;
    atomic_store(&pool.unfinished, count);
    atomic_store(&pool.unclaimed, count);
    atomic_fetch_add(&pool.jobs, 1);
    if (atomic_load(&pool.sleepers))
        syscall(SYS_futex, &pool.jobs, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
    run_tasks(0);
    while (atomic_load(&pool.unfinished))
        sched_yield();
    return 0;
}
