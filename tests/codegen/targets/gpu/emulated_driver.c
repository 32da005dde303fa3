// A fake of NVIDIA's driver and of the HIP runtime: it records each launch, and runs it on the CPU.
//
// Threads are coroutines. One warp runs to the next barrier before another starts, and the order of blocks and warps
// alternates, so that a missing barrier or a dependence between blocks produces a wrong result.
#undef _FORTIFY_SOURCE
#include <dlfcn.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

typedef long long i64;
enum { MAX_THREADS = 1024, STACK_BYTES = 1 << 17, MAX_ARGUMENTS = 64, MAX_RECORDS = 64 };
enum { INVALID_VALUE = 1, NOT_FOUND = 500, ASSERT = 710, DIVERGED = 719 };
enum { READY, SHUFFLING, WAITING, FINISHED };

static void barrier(void);
static unsigned shuffle(unsigned word, unsigned source);
static struct { unsigned thread, block, warp, errors; void *barrier, *shuffle; } machine = {0, 0, 32, 0, barrier, shuffle};
static struct { jmp_buf resume; int state, parity; unsigned shuffle_words[2]; } threads[MAX_THREADS];
static jmp_buf scheduler;
static void (*kernel)();
static i64 arguments[MAX_ARGUMENTS];

// The variables that the tests read and write.
struct { i64 function, blocks, threads, shared_bytes, stream, context, arguments[8]; } records[MAX_RECORDS];
i64 launch_count, load_count, context, next_error, record_only;

static void yield_thread(int state) {
  threads[machine.thread].state = state;
  if (!_setjmp(threads[machine.thread].resume)) _longjmp(scheduler, 1);
}

static void barrier(void) { yield_thread(WAITING); }

static unsigned shuffle(unsigned word, unsigned source) {
  unsigned thread = machine.thread, parity = threads[thread].parity ^= 1;
  threads[thread].shuffle_words[parity] = word;
  yield_thread(SHUFFLING);
  return threads[thread / machine.warp * machine.warp + source % machine.warp].shuffle_words[parity];
}

#define EXPAND_8(a) (a)[0], (a)[1], (a)[2], (a)[3], (a)[4], (a)[5], (a)[6], (a)[7]
#define EXPAND_32(a) EXPAND_8(a), EXPAND_8(a + 8), EXPAND_8(a + 16), EXPAND_8(a + 24)
static void run_thread(void) {
  for (;;) {
    yield_thread(FINISHED);
    kernel(EXPAND_32(arguments), EXPAND_32(arguments + 32));  // Each is a pointer or an i64.
  }
}

static void resume_thread(unsigned thread) {
  machine.thread = thread;
  if (!_setjmp(scheduler)) _longjmp(threads[thread].resume, 1);
}

__attribute__((constructor)) static void start_threads(void) {
  static ucontext_t start;
  for (machine.thread = 0; machine.thread < MAX_THREADS; machine.thread++) {
    getcontext(&start);
    start.uc_stack = (stack_t){.ss_sp = malloc(STACK_BYTES), .ss_size = STACK_BYTES};
    makecontext(&start, run_thread, 0);
    if (!_setjmp(scheduler)) setcontext(&start);
  }
}

// Returns the state in which all lanes stop, or -1 if they diverge.
static int run_warp(unsigned first, unsigned lanes) {
  do {
    for (unsigned lane = lanes; lane--;) resume_thread(first + lane);
    for (unsigned lane = 0; lane < lanes; lane++)
      if (threads[first + lane].state != threads[first].state) return -1;
  } while (threads[first].state == SHUFFLING && lanes == machine.warp);
  return threads[first].state == SHUFFLING ? -1 : threads[first].state;
}

static int run_block(unsigned size, unsigned is_reversed) {
  unsigned lanes = size < machine.warp ? size : machine.warp;
  for (unsigned thread = 0; thread < size; thread++) threads[thread].parity = 0;
  for (int state = WAITING; state == WAITING;) {
    for (unsigned done = 0; done < size; done += lanes) {
      int warp_state = run_warp(is_reversed ? size - lanes - done : done, lanes);
      if (warp_state < 0 || (done && warp_state != state)) return DIVERGED;
      state = warp_state;
    }
  }
  return 0;
}

typedef struct { void *library; int arguments, warp; } Module;
typedef struct { void (*kernel)(); Module *module; } Function;

int cuLaunchKernel(Function *function, unsigned blocks, unsigned blocks_y, unsigned blocks_z, unsigned size,
                   unsigned size_y, unsigned size_z, unsigned shared_bytes, void *stream, void **parameters, void **extra) {
  if (blocks_y * blocks_z * size_y * size_z != 1 || !blocks || !size || size > MAX_THREADS || extra) return INVALID_VALUE;
  for (int i = 0; i < function->module->arguments; i++) arguments[i] = *(i64 *)parameters[i];
  __auto_type record = &records[launch_count++ % MAX_RECORDS];
  *record = (__typeof__(*record)){(i64)function, blocks, size, shared_bytes, (i64)stream, context, {EXPAND_8(arguments)}};
  int status = next_error;
  kernel = function->kernel, machine.warp = function->module->warp, machine.errors = next_error = 0;
  for (unsigned done = 0; done < blocks && !status && !record_only; done++) {
    machine.block = launch_count % 2 ? blocks - 1 - done : done;
    status = run_block(size, (done + launch_count / 2) % 2);
  }
  return status ? status : machine.errors ? ASSERT : 0;
}

// An image is two bytes, the argument count and the warp size, followed by the path of a library.
int cuModuleLoadData(Module **module, const char *image) {
  void *library = dlopen(image + 2, RTLD_NOW);
  if (!library || image[0] > MAX_ARGUMENTS) return INVALID_VALUE;
  *(void **)dlsym(library, "machine") = &machine;
  *(*module = malloc(sizeof(Module))) = (Module){library, image[0], image[1]};
  load_count++;
  return 0;
}

int cuModuleGetFunction(Function **function, Module *module, const char *name) {
  *(*function = malloc(sizeof(Function))) = (Function){dlsym(module->library, name), module};
  return (*function)->kernel ? 0 : NOT_FOUND;
}

const char *hipGetErrorString(int error) { return error == ASSERT ? "device-side assert triggered" : "failed"; }
int cuGetErrorString(int error, const char **text) { return *text = hipGetErrorString(error), 0; }
int cuInit(unsigned flags) { return flags; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, 0; }
int cuDevicePrimaryCtxRetain(i64 *primary, int device) { return *primary = (1ll << 40) + device, 0; }
int cuCtxGetCurrent(i64 *current) { return *current = context, 0; }
int cuCtxSetCurrent(i64 current) { return context = current, 0; }
int cuFuncSetAttribute(Function *function, int attribute, int value) { return attribute != 8; }
int hipGetDevice(int *device) { return *device = context, 0; }
int hipSetDevice(int device) { return context = device, 0; }
__typeof__(cuLaunchKernel) hipModuleLaunchKernel __attribute__((alias("cuLaunchKernel")));
__typeof__(cuModuleLoadData) hipModuleLoadData __attribute__((alias("cuModuleLoadData")));
__typeof__(cuModuleGetFunction) hipModuleGetFunction __attribute__((alias("cuModuleGetFunction")));
