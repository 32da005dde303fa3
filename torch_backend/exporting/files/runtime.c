// Implements api.h, the export's header with the prefix `model_`. symbols.h gives the functions their exported names,
// so the export's name cannot collide with an identifier here. program.h holds everything specific to one model.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "symbols.h"
#include "api.h"

extern int (*const KERNELS[])(const long long *, long long, long long, long long, char *);
#define KERNEL(word) KERNELS[word]
// No internal symbol may end as an exported one does, in `_run` or `_bytes` for example.
#define uopc_run run_launch_table
#define uopc_most_bytes peak_memory
#include "driver.h"
#include "pool.h"
#include "fork.h"
#include "processor.h"

typedef struct { i64 weights_offset, state_offset, byte_count; } StateInitializer;  // For state that is not all zeros.
typedef struct { const char *encoding; i64 word_count; } Script;
typedef struct {
  const char *name;
  int required_features;
  int rank, intel_rank;   // The supported set with the lowest rank is chosen.
  const Script *scripts;  // One for each variant.
} InstructionSet;

static i64 floor_divide(i64 a, i64 b) { return b ? a / b - (a % b && (a < 0) != (b < 0)) : 0; }
static i64 modulo(i64 a, i64 b) { return a - b * floor_divide(a, b); }

static i64 bitcast_to_i64(double value) {
  i64 bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

#include "program.h"

// A decoded script has three parts:
// - a count, then that many pairs of a base's index and an offset, whose sums are the driver's arguments;
// - a count, then that many pairs of a launch's index and the index of its error message;
// - the driver's launch table.
enum { WEIGHTS, STATE, FIRST_TENSOR, FIRST_SCALAR = FIRST_TENSOR + INPUT_COUNT + OUTPUT_COUNT, BASE_COUNT = FIRST_SCALAR + SCALAR_COUNT };
enum { BAD_INDEX = 1, ZERO_DIVISION = 2 };

struct model_instance {
  const InstructionSet *instruction_set;
  char *weights, *state;
  i64 *scripts[VARIANT_COUNT];
  pthread_mutex_t state_mutex;  // Taken only between block_forks and unblock_forks.
};

static const char *const DTYPE_NAMES[] = {"bool",   "int8",   "int16",   "int32",    "int64",   "uint8",  "uint16",
                                          "uint32", "uint64", "float16", "bfloat16", "float32", "float64"};
static const int DTYPE_BYTES[] = {1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8};
static _Thread_local char error_message[2048];
static i64 instance_count;

__attribute__((format(printf, 2, 3))) static model_status set_error(model_status status, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(error_message, sizeof error_message, format, arguments);
  va_end(arguments);
  return status;
}

const char *model_last_error(void) { return error_message; }
const char *model_interface_digest(void) { return INTERFACE_DIGEST; }
int model_input_count(void) { return INPUT_COUNT; }
int model_output_count(void) { return OUTPUT_COUNT; }
const model_info *model_input(int index) { return 0 <= index && index < INPUT_COUNT ? &INFOS[index] : NULL; }
const model_info *model_output(int index) { return 0 <= index && index < OUTPUT_COUNT ? &INFOS[INPUT_COUNT + index] : NULL; }
const char *model_instruction_set(const model_t *model) { return model ? model->instruction_set->name : NULL; }
int model_cpu_quota(void) { return read_process_quota(); }

int64_t model_bytes(const model_tensor *tensor) {
  if (!tensor || (unsigned)tensor->dtype > MODEL_FLOAT64 || (unsigned)tensor->ndim > MODEL_MOST_DIMENSIONS) return -1;
  int64_t byte_count = DTYPE_BYTES[tensor->dtype];
  for (int d = 0; d < tensor->ndim; d++)
    if (tensor->shape[d] < 0 || __builtin_mul_overflow(byte_count, tensor->shape[d], &byte_count)) return -1;
  return byte_count;
}

model_status model_set_threads(int count) {
  if (count < 1 || count > MAX_THREADS)
    return set_error(MODEL_BAD_ARGUMENT, "the number of threads must be from 1 to %d, not %d", MAX_THREADS, count);
  set_thread_count(count);
  return MODEL_OK;
}

// Loading

static model_status select_kernels(model_t *model) {
  const char *requested = getenv("UOPC_ISA");
  if (requested && !*requested) requested = NULL;
  int features = detect_features(), use_intel_rank = is_intel();
  const InstructionSet *best = NULL;
  for (const InstructionSet *set = INSTRUCTION_SETS; set->name; set++) {
    if (set->required_features & ~features || (requested && strcmp(requested, set->name))) continue;
    if (!best || (use_intel_rank ? set->intel_rank < best->intel_rank : set->rank < best->rank)) best = set;
  }
  model->instruction_set = best;
  if (best) return MODEL_OK;
  if (requested)
    return set_error(MODEL_BAD_ARGUMENT, "UOPC_ISA names '%s', but the model's instruction sets are %s, and this "
                     "processor must have the one named", requested, INSTRUCTION_SET_NAMES);
  return set_error(MODEL_BAD_ARGUMENT, "this processor has none of the model's instruction sets: %s", INSTRUCTION_SET_NAMES);
}

// 64-bit FNV-1a.
static unsigned long long compute_hash(const char *data, i64 byte_count) {
  unsigned long long hash = 0xcbf29ce484222325;
  for (i64 i = 0; i < byte_count; i++) hash = (hash ^ (unsigned char)data[i]) * 0x100000001b3;
  return hash;
}

static model_status map_file(model_t *model, int descriptor, const char *path) {
  struct stat status;
  char prefix[sizeof WEIGHTS_PREFIX - 1];
  if (descriptor < 0 || fstat(descriptor, &status)) return set_error(MODEL_BAD_ARGUMENT, "cannot open %s: %m", path);
  ssize_t length = pread(descriptor, prefix, sizeof prefix, 0);
  if (length < 0) return set_error(MODEL_BAD_ARGUMENT, "cannot read %s: %m", path);
  if (memcmp(prefix, WEIGHTS_PREFIX, length))
    return set_error(MODEL_BAD_ARGUMENT, "%s does not match this library: it is damaged, or from another export", path);
  if (status.st_size != WEIGHTS_BYTES)
    return set_error(MODEL_BAD_ARGUMENT, "%s is truncated or damaged: it has %lld bytes, and should have %lld", path,
                     (i64)status.st_size, WEIGHTS_BYTES);
  char *mapping = mmap(NULL, WEIGHTS_BYTES, PROT_READ, MAP_PRIVATE, descriptor, 0);
  if (mapping == MAP_FAILED) return set_error(MODEL_OUT_OF_MEMORY, "cannot map %s: %m", path);
  model->weights = mapping;
  madvise(mapping, WEIGHTS_BYTES, MADV_HUGEPAGE);
  if (compute_hash(mapping, WEIGHTS_HEADER_BYTES) != WEIGHTS_HEADER_HASH)
    return set_error(MODEL_BAD_ARGUMENT, "%s is damaged: its header does not match this library's checksum", path);
  return MODEL_OK;
}

static model_status map_weights(model_t *model, const char *directory) {
  char *path;
  if (!directory) return set_error(MODEL_BAD_ARGUMENT, "the argument 'folder' is NULL");
  if (asprintf(&path, "%s/weights.safetensors", *directory ? directory : ".") < 0)
    return set_error(MODEL_OUT_OF_MEMORY, "out of memory");
  int descriptor = open(path, O_RDONLY | O_CLOEXEC);
  model_status status = map_file(model, descriptor, path);
  if (descriptor >= 0) close(descriptor);
  free(path);
  return status;
}

// Each word is a zigzag-encoded LEB128 integer.
static model_status decode_scripts(model_t *model) {
  for (int variant = 0; variant < VARIANT_COUNT; variant++) {
    const Script *script = &model->instruction_set->scripts[variant];
    const unsigned char *byte = (const unsigned char *)script->encoding;
    model->scripts[variant] = malloc(script->word_count * sizeof(i64));
    if (!model->scripts[variant]) return set_error(MODEL_OUT_OF_MEMORY, "out of memory");
    for (i64 index = 0; index < script->word_count; index++) {
      unsigned long long word = 0;
      for (int shift = 0;; shift += 7) {
        word |= (*byte & 127ULL) << shift;
        if (!(*byte++ & 128)) break;
      }
      model->scripts[variant][index] = word >> 1 ^ -(word & 1);
    }
  }
  return MODEL_OK;
}

model_status model_reset(model_t *model) {
  if (!model) return set_error(MODEL_BAD_ARGUMENT, "the argument 'model' is NULL");
  if (!STATE_BYTES) return MODEL_OK;
  char *new_state = mmap(NULL, STATE_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (new_state == MAP_FAILED) return set_error(MODEL_OUT_OF_MEMORY, "cannot allocate %lld bytes of state: %m", STATE_BYTES);
  for (const StateInitializer *part = STATE_INITIALIZERS; part->byte_count; part++)
    memcpy(new_state + part->state_offset, model->weights + part->weights_offset, part->byte_count);
  block_forks();
  pthread_mutex_lock(&model->state_mutex);
  char *old_state = model->state;
  model->state = new_state;
  pthread_mutex_unlock(&model->state_mutex);
  unblock_forks();
  if (old_state) munmap(old_state, STATE_BYTES);
  return MODEL_OK;
}

model_t *model_load(const char *folder) {
  model_t *model = calloc(1, sizeof *model);
  if (!model) {
    set_error(MODEL_OUT_OF_MEMORY, "out of memory");
    return NULL;
  }
  pthread_mutex_init(&model->state_mutex, NULL);
  ATOMIC_ADD(instance_count, 1);
  if (select_kernels(model) || map_weights(model, folder) || decode_scripts(model) || model_reset(model)) {
    model_free(model);
    return NULL;
  }
  return model;
}

void model_free(model_t *model) {
  if (!model) return;
  if (model->weights) munmap(model->weights, WEIGHTS_BYTES);
  if (model->state) munmap(model->state, STATE_BYTES);
  for (int variant = 0; variant < VARIANT_COUNT; variant++) free(model->scripts[variant]);
  pthread_mutex_destroy(&model->state_mutex);
  free(model);
  if (ATOMIC_ADD(instance_count, -1)) return;
  stop_workers();  // So that the library can be unloaded.
  i64 *block = __atomic_exchange_n(&cached_block, 0, __ATOMIC_ACQUIRE);
  if (block) munmap(block, *block);
}

// Running

typedef struct { i64 variant, output_sizes[OUTPUT_SIZE_COUNT + 1], bases[BASE_COUNT]; } Call;

static model_status check_dtype_and_ndim(const model_tensor *tensor, const model_info *info, const char *role) {
  if (tensor->dtype != info->dtype)
    return set_error(MODEL_BAD_DTYPE, "the %s '%s' must have the dtype %s, not %s", role, info->name, DTYPE_NAMES[info->dtype],
                     (unsigned)tensor->dtype <= MODEL_FLOAT64 ? DTYPE_NAMES[tensor->dtype] : "an unknown one");
  if (tensor->ndim != info->ndim)
    return set_error(MODEL_BAD_ARGUMENT, "the %s '%s' must have a shape of %d dimensions, not %d", role, info->name,
                     info->ndim, tensor->ndim);
  return MODEL_OK;
}

static model_status read_sizes(const model_tensor *inputs, i64 *size) {
  for (int i = 0; i < INPUT_COUNT; i++) {
    const model_info *info = &INFOS[i];
    model_status status = check_dtype_and_ndim(&inputs[i], info, "input");
    if (status) return status;
    if (IS_SCALAR[i] && !inputs[i].data) return set_error(MODEL_BAD_ARGUMENT, "the input '%s' has no data", info->name);
    for (int d = 0; d < info->ndim + IS_SCALAR[i]; d++, size++) {
      memcpy(size, IS_SCALAR[i] ? inputs[i].data : &inputs[i].shape[d], sizeof *size);
      i64 low = info->low[d], high = info->high[d];
      if (low <= *size && *size <= high) continue;
      if (IS_SCALAR[i])
        return set_error(MODEL_BAD_ARGUMENT, "the input '%s' is %lld, out of its range from %lld to %lld", info->name,
                         *size, low, high);
      if (low == high)
        return set_error(MODEL_BAD_ARGUMENT, "the input '%s' has the wrong shape: dimension %d must have the size %lld, "
                         "not %lld", info->name, d, low, *size);
      return set_error(MODEL_BAD_ARGUMENT, "dimension %d of the input '%s' has the size %lld, out of its range from %lld "
                       "to %lld", d, info->name, *size, low, high);
    }
  }
  return MODEL_OK;
}

static model_status plan_call(Call *call, const model_tensor *inputs, int input_count, const void *outputs, int output_count) {
  if (input_count != INPUT_COUNT || output_count != OUTPUT_COUNT)
    return set_error(MODEL_BAD_ARGUMENT, "the model has %d inputs and %d outputs, not %d and %d", INPUT_COUNT,
                     OUTPUT_COUNT, input_count, output_count);
  if ((INPUT_COUNT && !inputs) || (OUTPUT_COUNT && !outputs))
    return set_error(MODEL_BAD_ARGUMENT, "the argument 'inputs' or 'outputs' is NULL");
  i64 actual[INPUT_SIZE_COUNT + 1], expected[INPUT_SIZE_COUNT + 1], symbols[SYMBOL_COUNT + 1];
  model_status status = read_sizes(inputs, actual);
  if (status) return status;
  solve_symbols(actual, symbols, expected);
  for (int i = 0, index = 0; i < INPUT_COUNT; i++)
    for (int d = 0; d < INFOS[i].ndim + IS_SCALAR[i]; d++, index++)
      if (actual[index] != expected[index])
        return set_error(MODEL_BAD_ARGUMENT, "the input '%s' has the wrong shape: dimension %d has the size %lld, and "
                         "must be %s, such as %lld", INFOS[i].name, d, actual[index], SIZE_CONSTRAINTS[index], expected[index]);
  const char *failed_guard = select_variant(symbols, &call->variant, call->output_sizes, call->bases + FIRST_SCALAR);
  if (failed_guard)
    return set_error(MODEL_BAD_ARGUMENT, "the model was not exported for these sizes: it needs %s", failed_guard);
  return MODEL_OK;
}

model_status model_output_shapes(const model_tensor *inputs, int input_count, model_tensor *outputs, int output_count) {
  Call call;
  model_status status = plan_call(&call, inputs, input_count, outputs, output_count);
  if (status) return status;
  for (int i = 0, index = 0; i < OUTPUT_COUNT; i++) {
    const model_info *info = &INFOS[INPUT_COUNT + i];
    outputs[i].dtype = info->dtype, outputs[i].ndim = info->ndim;
    for (int d = 0; d < info->ndim; d++) outputs[i].shape[d] = call.output_sizes[index++];
    if (model_bytes(&outputs[i]) < 0) return set_error(MODEL_OUT_OF_MEMORY, "the output '%s' is too large", info->name);
  }
  return MODEL_OK;
}

static model_status check_outputs(const model_tensor *outputs, const i64 *size) {
  for (int i = 0; i < OUTPUT_COUNT; i++) {
    const model_info *info = &INFOS[INPUT_COUNT + i];
    model_status status = check_dtype_and_ndim(&outputs[i], info, "output");
    if (status) return status;
    for (int d = 0; d < info->ndim; d++, size++)
      if (outputs[i].shape[d] != *size)
        return set_error(MODEL_BAD_ARGUMENT, "the output '%s' has the wrong shape: dimension %d must have the size %lld, "
                         "not %lld", info->name, d, *size, (i64)outputs[i].shape[d]);
  }
  return MODEL_OK;
}

static model_status read_addresses(const model_tensor *inputs, const model_tensor *outputs, i64 *starts) {
  i64 ends[INPUT_COUNT + OUTPUT_COUNT + 1];
  for (int i = 0; i < INPUT_COUNT + OUTPUT_COUNT; i++) {
    const model_tensor *tensor = i < INPUT_COUNT ? &inputs[i] : &outputs[i - INPUT_COUNT];
    i64 byte_count = model_bytes(tensor);
    if (byte_count < 0) return set_error(MODEL_BAD_ARGUMENT, "'%s' is too large", INFOS[i].name);
    if (byte_count && !tensor->data) return set_error(MODEL_BAD_ARGUMENT, "'%s' has no data", INFOS[i].name);
    starts[i] = (i64)tensor->data, ends[i] = starts[i] + byte_count;
    for (int j = 0; j < i; j++)
      if ((INFOS[i].is_written || INFOS[j].is_written) && max_i64(starts[i], starts[j]) < min_i64(ends[i], ends[j]))
        return set_error(MODEL_BAD_ARGUMENT, "'%s' and '%s' overlap, and one is written", INFOS[j].name, INFOS[i].name);
  }
  return MODEL_OK;
}

static model_status report_error(int error, const i64 *messages) {
  const char *location = "a kernel";
  for (i64 remaining = *messages++; remaining--; messages += 2)
    if (messages[0] == error >> ERROR_BITS) location = MESSAGES[messages[1]];
  if (error & OUT_OF_MEMORY) return set_error(MODEL_OUT_OF_MEMORY, "cannot allocate memory for intermediate results");
  if (error & BAD_INDEX) return set_error(MODEL_BAD_INDEX, "index out of range in %s", location);
  if (error & ZERO_DIVISION) return set_error(MODEL_BAD_VALUE, "division by zero in %s", location);
  return set_error(MODEL_BAD_VALUE, "a probability outside [0, 1] in %s", location);
}

model_status model_run(
    model_t *model, const model_tensor *inputs, int input_count, const model_tensor *outputs, int output_count) {
  if (!model) return set_error(MODEL_BAD_ARGUMENT, "the argument 'model' is NULL");
  Call call;
  model_status status = plan_call(&call, inputs, input_count, outputs, output_count);
  if (!status) status = check_outputs(outputs, call.output_sizes);
  if (!status) status = read_addresses(inputs, outputs, call.bases + FIRST_TENSOR);
  if (status) return status;
  block_forks();
  if (STATE_BYTES) pthread_mutex_lock(&model->state_mutex);
  call.bases[WEIGHTS] = (i64)model->weights, call.bases[STATE] = (i64)model->state;
  const i64 *script = model->scripts[call.variant];
  i64 argument_count = *script++, arguments[argument_count + 1];
  for (i64 i = 0; i < argument_count; i++, script += 2) arguments[i] = call.bases[script[0]] + script[1];
  int error = run_launch_table(&POOL, script + 1 + 2 * script[0], arguments, NULL);
  if (STATE_BYTES) pthread_mutex_unlock(&model->state_mutex);
  unblock_forks();
  return error ? report_error(error, script) : MODEL_OK;
}
