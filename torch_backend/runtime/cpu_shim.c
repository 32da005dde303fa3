// The CPU driver. It runs a launch table (see base.py and cpu_table.py) in one parallel region of a thread pool.
//
// The tasks of a launch are split into one partition per thread, and each partition into chunks. A thread starts on its
// own partition, whose data it has probably just written, and then steals chunks from the back of the others. Threads
// wait only for launches to finish and never for each other, so the pool may provide fewer threads than requested.
typedef long long i64;
typedef int Kernel(const i64 *args, i64 begin, i64 end, i64 previous, char *scratch);
typedef void Task(i64 begin, i64 end, void *context);
typedef void LaunchCallback(i64 launch_index);  // Called before each launch, and with -1 after the last.

#ifndef KERNEL  // A table holds kernels' addresses, except in an exported library, where it holds their indices.
#define KERNEL(word) ((Kernel *)(word))
#endif

typedef struct {
  int (*parallel_for)(i64 begin, i64 end, i64 grain, Task *task, void *context);
  int (*get_num_threads)(unsigned *count);
} Pool;

void *mmap(void *, unsigned long, int, int, int, long);
int munmap(void *, unsigned long), madvise(void *, unsigned long, int), sched_yield(void);
enum { READ_WRITE = 3, PRIVATE_ANONYMOUS = 0x22, HUGE_PAGES = 14, PAGE_BYTES = 4096 };
enum { OUT_OF_MEMORY = 4, NOT_FINITE = 16 };  // Error flags, like those that kernels return.
enum { ERROR_BITS = 8 };                      // The result holds the failed launch's index above these bits.

enum {
  WORK_PER_THREAD = 48000,     // In instructions. Less work than this does not repay opening a parallel region.
  WORK_PER_PARTITION = 16000,  // The same inside an open region, where the only cost is moving the data.
  WORK_PER_CHUNK = 12000,      // Keeps the cost of claiming a chunk small relative to running it.
  MAX_CHUNKS = 64,             // Per partition.
  MAX_SPINS = 2000,            // Before a waiting thread yields its core.
  MAX_CACHED_BYTES = 1 << 27,  // A block up to this size is cached for the next call, which avoids its page faults.
};

static i64 *cached_block;  // Memory that no call is using. Its first word is its size.
i64 uopc_most_bytes;       // The largest request of one call. Only benchmarks read it, so a data race is harmless.

static i64 *allocate_block(i64 byte_count) {
  if (byte_count > uopc_most_bytes) uopc_most_bytes = byte_count;
  i64 *block = __atomic_exchange_n(&cached_block, 0, __ATOMIC_ACQUIRE);
  if (block && *block >= byte_count) return block;
  if (block) munmap(block, *block);
  block = mmap(0, byte_count, READ_WRITE, PRIVATE_ANONYMOUS, -1, 0);
  if (block == (i64 *)-1) return 0;
  madvise(block, byte_count, HUGE_PAGES);
  *block = byte_count;
  return block;
}

static void release_block(i64 *block) {
  if (*block <= MAX_CACHED_BYTES) block = __atomic_exchange_n(&cached_block, block, __ATOMIC_ACQ_REL);
  if (block) munmap(block, *block);
}

// The floating-point mode belongs to a thread. It selects the rounding, the flushing of subnormals and the traps.
#ifdef __x86_64__
enum { MXCSR_STATUS_FLAGS = 0x3f };
static i64 get_float_mode(void) { return __builtin_ia32_stmxcsr() & ~MXCSR_STATUS_FLAGS; }
static void set_float_mode(i64 mode) { __builtin_ia32_ldmxcsr(mode | (__builtin_ia32_stmxcsr() & MXCSR_STATUS_FLAGS)); }
#else
static i64 get_float_mode(void) {
  i64 mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
static void set_float_mode(i64 mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#endif

typedef struct {
  Kernel *kernel;
  const i64 *args;
  i64 task_count, partition_count, chunks_per_partition;
  i64 wait_count;   // This many launches at the start of the table must have finished first.
  i64 fallback_of;  // If not 0, this launch runs only if launch `fallback_of - 1` reported NOT_FINITE.
  _Alignas(64) i64 finished_chunks;
  int error;
} Launch;

// How many chunks of a partition have been claimed from its front and its back, in launch `launch_number - 1`.
typedef struct {
  _Alignas(128) union { i64 word; struct { int launch_number; short front, back; }; };
} ChunkQueue;

typedef struct {
  Launch *launches;
  ChunkQueue *queues;
  i64 begin, end, scratch_bytes;
  char *scratch;
  i64 float_mode;  // The caller's.
  int error;
} ParallelRegion;

static int is_skipped(const ParallelRegion *region, const Launch *launch) {
  if (launch->task_count <= 0) return 1;
  return launch->fallback_of && !(region->launches[launch->fallback_of - 1].error & NOT_FINITE);
}

static int is_finished(const Launch *launch) {
  i64 chunk_count = launch->partition_count * launch->chunks_per_partition;
  return __atomic_load_n(&launch->finished_chunks, __ATOMIC_ACQUIRE) == chunk_count;
}

// Return the index of a chunk that the calling thread must now run, or -1 if none is left.
static i64 claim_chunk(ChunkQueue *queue, int launch_number, i64 chunk_count, int is_owner) {
  ChunkQueue current = {.word = __atomic_load_n(&queue->word, __ATOMIC_RELAXED)}, next;
  do {
    next = current.launch_number < launch_number ? (ChunkQueue){.launch_number = launch_number} : current;
    if (next.launch_number > launch_number || next.front + next.back >= chunk_count) return -1;
    if (is_owner) next.front++;
    else next.back++;
  } while (!__atomic_compare_exchange_n(&queue->word, &current.word, next.word, 1, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
  return is_owner ? next.front - 1 : chunk_count - next.back;
}

static void run_launch(ParallelRegion *region, i64 launch_index, i64 thread) {
  Launch *launch = &region->launches[launch_index];
  i64 partition_count = launch->partition_count, chunk_count = launch->chunks_per_partition, previous = -1;
  for (i64 offset = 0; offset < partition_count; offset++) {
    if (offset && is_finished(launch)) break;
    i64 partition = (thread + offset) % partition_count, completed = 0;
    int error = 0;
    for (;; completed++) {
      // A launch with one partition has one chunk and one thread, so it needs no queue.
      i64 chunk = partition_count == 1 ? -completed : claim_chunk(&region->queues[partition], launch_index + 1, chunk_count, !offset);
      if (chunk < 0) break;
      i64 begin = launch->task_count * (partition * chunk_count + chunk) / (partition_count * chunk_count);
      i64 end = launch->task_count * (partition * chunk_count + chunk + 1) / (partition_count * chunk_count);
      error |= launch->kernel(launch->args, begin, end, previous, region->scratch + thread * region->scratch_bytes);
      previous = end - 1;
    }
    if (error) __atomic_fetch_or(&launch->error, error, __ATOMIC_RELAXED);
    if (error & ~NOT_FINITE) __atomic_fetch_or(&region->error, error & ~NOT_FINITE, __ATOMIC_RELAXED);
    if (completed) __atomic_fetch_add(&launch->finished_chunks, completed, __ATOMIC_RELEASE);
  }
}

static void back_off(i64 spins) {
  if (spins > MAX_SPINS) sched_yield();
#ifdef __x86_64__
  else __builtin_ia32_pause();
#endif
}

static void run_launches(ParallelRegion *region, i64 thread) {
  for (i64 index = region->begin, finished_count = index; index < region->end; index++) {
    Launch *launch = &region->launches[index];
    if (thread >= launch->partition_count) continue;
    for (; finished_count < launch->wait_count; finished_count++) {
      const Launch *dependency = &region->launches[finished_count];
      for (i64 spins = 0; !is_skipped(region, dependency) && !is_finished(dependency); spins++) {
        if (__atomic_load_n(&region->error, __ATOMIC_RELAXED)) return;
        back_off(spins);
      }
    }
    if (__atomic_load_n(&region->error, __ATOMIC_RELAXED)) return;
    if (!is_skipped(region, launch)) run_launch(region, index, thread);
  }
}

// Any thread may run any chunk, so each uses the caller's floating-point mode for the duration of the region.
static void run_thread(i64 thread, i64 end, void *context) {
  ParallelRegion *region = context;
  i64 thread_mode = get_float_mode();
  if (thread_mode != region->float_mode) set_float_mode(region->float_mode);
  run_launches(region, thread);
  if (thread_mode != region->float_mode) set_float_mode(thread_mode);
}

static i64 min_i64(i64 a, i64 b) { return a < b ? a : b; }
static i64 max_i64(i64 a, i64 b) { return a > b ? a : b; }
static i64 round_up_to_page(i64 byte_count) { return (byte_count + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES; }

// The opcodes of size expressions, in the order of the table in cpu_table.py.
enum { ARGUMENT, CONSTANT, ADD, MUL, FLOORDIV, MOD, MAX, MIN, LT, LE, EQ, NE, AND, OR };

static i64 evaluate_instruction(const i64 *words, const i64 *values, const i64 *arguments) {
  if (words[0] <= CONSTANT) return words[0] == ARGUMENT ? arguments[words[1]] : words[1];
  i64 a = values[words[1]], b = values[words[2]], divisor = max_i64(b, 1);
  switch (words[0]) {
  case ADD: return a + b;
  case MUL: return a * b;
  case FLOORDIV: return a / divisor - (a % divisor < 0);
  case MOD: return a % divisor + (a % divisor < 0) * divisor;
  case MAX: return max_i64(a, b);
  case MIN: return min_i64(a, b);
  case LT: return a < b;
  case LE: return a <= b;
  case EQ: return a == b;
  case NE: return a != b;
  case AND: return a & b;
  default: return a | b;
  }
}

// Read the next operand of `table`: a slot or -1, a constant to add, and whether to add the address of `arena`.
static i64 read_operand(const i64 **table, const i64 *values, char *arena) {
  const i64 *words = *table;
  *table += 3;
  return (words[0] < 0 ? 0 : values[words[0]]) + words[1] + (words[2] ? (i64)arena : 0);
}

int uopc_run(const Pool *pool, const i64 *table, const i64 *arguments, LaunchCallback *callback) {
  unsigned max_threads;
  pool->get_num_threads(&max_threads);
  i64 tensor_count = *table++, slot_count = *table++, instruction_count = *table++, kernel_arg_count = *table++;
  i64 values[slot_count + 1];
  for (i64 slot = 0; slot < tensor_count; slot++) values[slot] = arguments[slot];
  for (; instruction_count--; table += 4) values[table[0]] = evaluate_instruction(table + 1, values, arguments);

  // One block holds its size, the queues, the launches, their arguments, the arena and each thread's scratch memory.
  i64 scratch_bytes = round_up_to_page(read_operand(&table, values, 0));
  i64 arena_bytes = round_up_to_page(read_operand(&table, values, 0));
  i64 launch_count = *table++;
  i64 header_bytes = round_up_to_page(sizeof(ChunkQueue) * (max_threads + 1) + sizeof(Launch) * launch_count + 8 * kernel_arg_count);
  i64 *block = allocate_block(header_bytes + arena_bytes + max_threads * scratch_bytes);
  if (!block) return OUT_OF_MEMORY;
  char *arena = (char *)block + header_bytes;
  ChunkQueue *queues = (ChunkQueue *)block + 1;
  ParallelRegion region = {(Launch *)(queues + max_threads), queues, .scratch = arena + arena_bytes,
                           .scratch_bytes = scratch_bytes, .float_mode = get_float_mode()};

  i64 *args = (i64 *)(region.launches + launch_count), thread_count = 1, parallel_work = 0;
  for (Launch *launch = region.launches; launch < region.launches + launch_count; launch++) {
    launch->kernel = KERNEL(*table++);
    launch->wait_count = *table++;
    launch->fallback_of = *table++;
    launch->task_count = read_operand(&table, values, 0);
    launch->finished_chunks = launch->error = 0;
    launch->args = args;
    i64 work = read_operand(&table, values, 0);
    for (i64 remaining = *table++; remaining--;) *args++ = read_operand(&table, values, arena);
    launch->partition_count = launch->chunks_per_partition = 1;
    if (work < 2 * WORK_PER_PARTITION || launch->task_count < 2 || max_threads < 2) continue;
    launch->partition_count = min_i64(min_i64(work / WORK_PER_PARTITION, launch->task_count), max_threads);
    launch->chunks_per_partition = min_i64(min_i64(work / WORK_PER_CHUNK, launch->task_count) / launch->partition_count, MAX_CHUNKS);
    if (launch->fallback_of) continue;
    thread_count = max_i64(thread_count, launch->partition_count);
    parallel_work += work;
  }
  thread_count = min_i64(thread_count, parallel_work / WORK_PER_THREAD);
  for (i64 index = 0, min_wait_count = 0; index < launch_count; index++) {
    Launch *launch = &region.launches[index];
    if (launch->partition_count > thread_count) {
      launch->partition_count = max_i64(thread_count, 1);
      if (thread_count <= 1) launch->chunks_per_partition = 1;
    }
    // A thread that skips a launch must not claim chunks of the next one while other threads still use the queues.
    launch->wait_count = max_i64(launch->wait_count, min_wait_count);
    if (launch->partition_count > 1 && launch->partition_count < thread_count) min_wait_count = index + 1;
  }

  for (i64 partition = 0; partition < thread_count; partition++) queues[partition].word = 0;
  for (; region.begin < launch_count && !region.error; region.begin = region.end) {
    region.end = callback ? region.begin + 1 : launch_count;
    if (callback) callback(region.begin);
    if (thread_count > 1) pool->parallel_for(0, thread_count, 1, run_thread, &region);
    else run_launches(&region, 0);
  }
  if (callback) callback(-1);

  int error = 0;
  for (int index = 0; region.error && !error; index++) {
    int flags = region.launches[index].error & ~NOT_FINITE;
    if (flags) error = flags | index << ERROR_BITS;
  }
  release_block(block);
  return error;
}
