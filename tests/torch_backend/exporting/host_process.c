// host_process DIRECTORY SCENARIO: uses the export of test_host_process.py as an application would.
#define _GNU_SOURCE
#include <assert.h>
#include <dirent.h>
#include <dlfcn.h>
#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "model.h"

enum { SIZE = 1 << 20, TIMEOUT_SECONDS = 120 };
typedef struct { float input[SIZE], product[SIZE], counter[SIZE]; } Buffers;

static model_t *model;
static Buffers buffers, thread_buffers, expected;
static int is_stopping;

static void run_model(Buffers *data) {
  model_tensor input = {data->input, MODEL_FLOAT32, 1, {SIZE}};
  model_tensor outputs[] = {{data->product, MODEL_FLOAT32, 1, {SIZE}}, {data->counter, MODEL_FLOAT32, 1, {SIZE}}};
  assert(model_run(model, &input, 1, outputs, 2) == MODEL_OK);
}

static void wait_for_success(pid_t child) {
  int status;
  assert(waitpid(child, &status, 0) == child && status == 0);
}

static void *run_until_stopped(void *unused) {
  for (int i = 1; !__atomic_load_n(&is_stopping, __ATOMIC_RELAXED); i++) {
    run_model(&thread_buffers);
    if (i % 5 == 0) assert(!model_reset(model) && !model_set_threads(1 + i % 3));
  }
  return NULL;
}

// Each run increments every element of the state, so unequal elements reveal a partial run.
static void check_fork(void) {
  pthread_t thread;
  assert(!pthread_create(&thread, NULL, run_until_stopped, NULL));
  for (int i = 0; i < 20; i++) {
    usleep(1000);
    pid_t child = fork();
    if (child) {
      wait_for_success(child);
      continue;
    }
    alarm(TIMEOUT_SECONDS);
    run_model(&buffers);
    for (int j = 0; j < SIZE; j++) assert(buffers.counter[j] == buffers.counter[0]);
    assert(!model_reset(model) && !model_set_threads(1));
    model_free(model);
    _exit(0);
  }
  __atomic_store_n(&is_stopping, 1, __ATOMIC_RELAXED);
  pthread_join(thread, NULL);
}

static void set_flush_to_zero(int is_enabled) {
#ifdef __x86_64__
  __builtin_ia32_ldmxcsr((__builtin_ia32_stmxcsr() & ~0x8040) | (is_enabled ? 0x8040 : 0));
#else
  unsigned long mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  __asm__ volatile("msr fpcr, %0" : : "r"((mode & ~(1UL << 24)) | (unsigned long)is_enabled << 24));
#endif
}

static void check_float_modes(void) {
  for (int i = 0; i < SIZE; i++) buffers.input[i] = i % 2 ? 1e-39f : 1.0f + i;
  assert(!model_set_threads(4));
  run_model(&buffers);  // The workers start in the default mode.
  const int ROUNDING_MODES[] = {FE_UPWARD, FE_TONEAREST, FE_TOWARDZERO, FE_TONEAREST};
  for (int i = 0; i < 4; i++) {
    fesetround(ROUNDING_MODES[i]);
    set_flush_to_zero(i == 1);
    for (int j = 0; j < SIZE; j++) expected.product[j] = buffers.input[j] * 0.3f;
    for (int repetition = 0; repetition < 5; repetition++) {
      run_model(&buffers);
      assert(!memcmp(buffers.product, expected.product, sizeof expected.product));
    }
  }
}

static void pin_thread(void) {
  cpu_set_t mask;
  CPU_ZERO(&mask);
  CPU_SET(sched_getcpu(), &mask);
  assert(!sched_setaffinity(0, sizeof mask, &mask));
}

static void *run_pinned(void *unused) {
  pin_thread();
  run_model(&buffers);
  return NULL;
}

// Print the number of CPUs that each thread other than the main one may use.
static void print_worker_affinities(void) {
  DIR *tasks = opendir("/proc/self/task");
  for (struct dirent *entry; (entry = readdir(tasks));) {
    cpu_set_t mask;
    int thread = atoi(entry->d_name);
    if (thread && thread != getpid() && !sched_getaffinity(thread, sizeof mask, &mask)) printf("%d\n", CPU_COUNT(&mask));
  }
  closedir(tasks);
}

static void check_unloading(const char *path) {
  void *library = dlopen(path, RTLD_NOW);
  assert(library && !dlclose(library) && !dlopen(path, RTLD_NOW | RTLD_NOLOAD));
  pid_t child = fork();
  if (!child) _exit(0);
  wait_for_success(child);
}

// The library in `directory` has the same function names as the one that this program is linked with.
static void check_interposition(const char *directory) {
  char *path;
  assert(asprintf(&path, "%s/libmodel.so", directory) > 0);
  void *library = dlopen(path, RTLD_NOW);
  assert(library);
  __typeof__(model_load) *load = dlsym(library, "model_load");
  __typeof__(model_run) *run = dlsym(library, "model_run");
  float x[3] = {-1, 0, 2}, y[3];
  model_tensor input = {x, MODEL_FLOAT32, 1, {3}}, output = {y, MODEL_FLOAT32, 1, {3}};
  assert(!load("/no such directory"));
  assert(!run(load(directory), &input, 1, &output, 1) && y[0] == 0 && y[2] == 2);
}

int main(int argc, char **argv) {
  alarm(TIMEOUT_SECONDS);
  model = model_load(argv[1]);
  if (!model) return puts(model_last_error()), 1;
  const char *scenario = argv[2];
  if (!strcmp(scenario, "fork")) check_fork();
  else if (!strcmp(scenario, "float-modes")) check_float_modes();
  else if (!strcmp(scenario, "unload")) check_unloading(argv[3]);
  else if (!strcmp(scenario, "interpose")) check_interposition(argv[3]);
  else if (!strcmp(scenario, "instruction-set")) puts(model_instruction_set(model));
  else if (!strcmp(scenario, "quota")) printf("%d\n", model_cpu_quota());
  else if (!strcmp(scenario, "pinned-caller")) {
    pthread_t thread;
    assert(!pthread_create(&thread, NULL, run_pinned, NULL) && !pthread_join(thread, NULL));
    usleep(10000);  // A joined thread stays in /proc briefly.
    print_worker_affinities();
  } else {
    assert(!strcmp(scenario, "workers"));
    if (argc > 3) assert(!model_set_threads(atoi(argv[3])));
    run_model(&buffers);
    print_worker_affinities();
  }
  model_free(model);
  return 0;
}
