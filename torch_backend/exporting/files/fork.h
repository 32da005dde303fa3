// Fork safety. fork() blocks new calls and waits for those in progress, so the child inherits no locked model and no
// partly written state.
#include <pthread.h>
#include <time.h>

static pthread_mutex_t fork_mutex = PTHREAD_MUTEX_INITIALIZER;
static i64 active_calls;

// A call holds the mutex only to register itself, so a thread that runs in a loop cannot starve fork().
static void block_forks(void) {
  pthread_mutex_lock(&fork_mutex);
  ATOMIC_ADD(active_calls, 1);
  pthread_mutex_unlock(&fork_mutex);
}

static void unblock_forks(void) { ATOMIC_ADD(active_calls, -1); }

static void prepare_fork(void) {
  const struct timespec poll_interval = {.tv_nsec = 50000};
  pthread_mutex_lock(&fork_mutex);
  while (ATOMIC_LOAD(active_calls)) nanosleep(&poll_interval, NULL);
}

static void resume_parent(void) { pthread_mutex_unlock(&fork_mutex); }

static void resume_child(void) {
  pthread_mutex_init(&fork_mutex, NULL);
  reset_pool();
}

#ifdef __GLIBC__
// dlclose() must unregister the handlers, or the next fork() jumps to unmapped code. pthread_atfork relies on gcc's
// start files for that, and Zig links none, so the handlers are registered under a key of this library's own.
int __register_atfork(void (*prepare)(void), void (*parent)(void), void (*child)(void), void *key);
void __cxa_finalize(void *key);

__attribute__((constructor)) static void register_fork_handlers(void) {
  __register_atfork(prepare_fork, resume_parent, resume_child, &fork_mutex);
}

__attribute__((destructor)) static void unregister_fork_handlers(void) { __cxa_finalize(&fork_mutex); }
#else  // musl never unloads a library.
__attribute__((constructor)) static void register_fork_handlers(void) {
  pthread_atfork(prepare_fork, resume_parent, resume_child);
}
#endif
