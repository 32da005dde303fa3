// The library's thread pool. The driver waits for tasks and never for a particular thread, so a worker that wakes
// after the job has closed skips it, and a caller that finds the pool busy runs all its tasks itself.
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>

#include "affinity.h"
#include "cgroup.h"

enum {
  MAX_THREADS = 1024,
  SPIN_NANOSECONDS = 2000000,  // Workers spin this long after a job, so that back-to-back runs need no wake-up.
};

static struct {
  pthread_mutex_t owner_mutex;  // Held during a job, and while workers start or stop.
  pthread_mutex_t sleep_mutex;
  pthread_cond_t wake_condition;
  pthread_t workers[MAX_THREADS];
  int requested_threads, default_threads;  // Each is 0 until it is set.
  int worker_count, sleeper_count, is_stopping;
  Task *task;
  void *context;
  i64 job_threads;
  _Alignas(128) i64 generation;  // Odd while a job is open for workers to join.
  _Alignas(128) i64 active_workers;
} pool = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};

#define ATOMIC_LOAD(variable) __atomic_load_n(&(variable), __ATOMIC_SEQ_CST)
#define ATOMIC_ADD(variable, increment) __atomic_add_fetch(&(variable), increment, __ATOMIC_SEQ_CST)

static i64 get_nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static i64 wait_for_generation(i64 previous) {
  for (i64 spins = 0, start = get_nanoseconds(); ATOMIC_LOAD(pool.generation) == previous; back_off(spins++)) {
    if (spins <= MAX_SPINS || get_nanoseconds() - start < SPIN_NANOSECONDS) continue;
    pthread_mutex_lock(&pool.sleep_mutex);
    ATOMIC_ADD(pool.sleeper_count, 1);
    while (ATOMIC_LOAD(pool.generation) == previous) pthread_cond_wait(&pool.wake_condition, &pool.sleep_mutex);
    ATOMIC_ADD(pool.sleeper_count, -1);
    pthread_mutex_unlock(&pool.sleep_mutex);
  }
  return ATOMIC_LOAD(pool.generation);
}

static void *run_worker(void *argument) {
  for (i64 thread = (i64)argument, generation = -1;;) {
    generation = wait_for_generation(generation);
    if (ATOMIC_LOAD(pool.is_stopping)) return NULL;
    if (generation % 2 == 0) continue;
    ATOMIC_ADD(pool.active_workers, 1);
    if (ATOMIC_LOAD(pool.generation) == generation && thread < pool.job_threads) pool.task(thread, thread + 1, pool.context);
    ATOMIC_ADD(pool.active_workers, -1);
  }
}

static void advance_generation(i64 increment) {
  ATOMIC_ADD(pool.generation, increment);
  if (!ATOMIC_LOAD(pool.sleeper_count)) return;
  pthread_mutex_lock(&pool.sleep_mutex);
  pthread_cond_broadcast(&pool.wake_condition);
  pthread_mutex_unlock(&pool.sleep_mutex);
}

static void start_workers(i64 count) {
  CpuMask affinity = get_process_affinity();
  sigset_t all_signals, previous_signals;  // Workers block every signal, so that the application's threads get them.
  sigfillset(&all_signals);
  pthread_sigmask(SIG_SETMASK, &all_signals, &previous_signals);
  for (; pool.worker_count < count; pool.worker_count++) {
    pthread_t *worker = &pool.workers[pool.worker_count];
    if (pthread_create(worker, NULL, run_worker, (void *)(pool.worker_count + 1LL))) break;
    pthread_setaffinity_np(*worker, sizeof affinity, affinity.bits);
  }
  pthread_sigmask(SIG_SETMASK, &previous_signals, NULL);
}

static void stop_workers(void) {
  pthread_mutex_lock(&pool.owner_mutex);
  ATOMIC_ADD(pool.is_stopping, 1);
  advance_generation(2);
  while (pool.worker_count) pthread_join(pool.workers[--pool.worker_count], NULL);
  ATOMIC_ADD(pool.is_stopping, -1);
  pthread_mutex_unlock(&pool.owner_mutex);
}

static int parallel_for(i64 begin, i64 end, i64 grain, Task *task, void *context) {
  if (pthread_mutex_trylock(&pool.owner_mutex)) {
    task(0, 1, context);
    return 0;
  }
  if (pool.worker_count < end - 1) start_workers(end - 1);
  pool.task = task, pool.context = context, pool.job_threads = end;
  advance_generation(1);
  task(0, 1, context);
  ATOMIC_ADD(pool.generation, 1);
  for (i64 spins = 0; ATOMIC_LOAD(pool.active_workers);) back_off(spins++);
  pthread_mutex_unlock(&pool.owner_mutex);
  return 0;
}

// It is computed at first use, so that a process or a forked child can restrict its affinity after loading.
static int get_default_thread_count(void) {
  int count = ATOMIC_LOAD(pool.default_threads);
  if (count) return count;
  CpuMask affinity = get_process_affinity();
  count = max_i64(CPU_COUNT_S(sizeof affinity, affinity.bits), 1);
  count = min_i64(combine_quotas(count, read_process_quota()), MAX_THREADS);
  __atomic_store_n(&pool.default_threads, count, __ATOMIC_SEQ_CST);
  return count;
}

static int get_thread_count(unsigned *count) {
  int requested = ATOMIC_LOAD(pool.requested_threads);
  *count = requested ? requested : get_default_thread_count();
  return 0;
}

static void set_thread_count(int count) {
  int previous = __atomic_exchange_n(&pool.requested_threads, count, __ATOMIC_SEQ_CST);
  if ((previous ? previous : ATOMIC_LOAD(pool.default_threads)) > count) stop_workers();
}

static const Pool POOL = {parallel_for, get_thread_count};

// A forked child has none of the parent's workers, and starts its own.
static void reset_pool(void) {
  pthread_mutex_init(&pool.owner_mutex, NULL);
  pthread_mutex_init(&pool.sleep_mutex, NULL);
  pthread_cond_init(&pool.wake_condition, NULL);
  pool.default_threads = pool.worker_count = pool.sleeper_count = pool.is_stopping = 0;
  pool.generation = pool.active_workers = 0;
}
