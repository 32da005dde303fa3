// A model exported by uopc. example.c shows these functions in use, and manifest.json lists the tensors.
//
// Any thread may call any function at any time, except that a model must be idle when it is freed. Runs of one model
// are concurrent, unless it has state: then they are serialized. fork() waits for the runs in progress.
#ifndef MODEL_H
#define MODEL_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

enum { MODEL_MOST_DIMENSIONS = 16 };

// A bool is one byte, 0 or 1.
typedef enum {
  MODEL_BOOL, MODEL_INT8, MODEL_INT16, MODEL_INT32, MODEL_INT64, MODEL_UINT8, MODEL_UINT16, MODEL_UINT32, MODEL_UINT64,
  MODEL_FLOAT16, MODEL_BFLOAT16, MODEL_FLOAT32, MODEL_FLOAT64
} model_dtype;

typedef enum {
  MODEL_OK,
  MODEL_BAD_ARGUMENT,  // A count, a shape, a size out of its range, a null pointer, or tensors that overlap.
  MODEL_BAD_DTYPE,
  MODEL_BAD_INDEX,
  MODEL_BAD_VALUE,  // An integer division by zero, or a probability outside [0, 1].
  MODEL_OUT_OF_MEMORY
} model_status;

// Dense and row-major, in the caller's memory.
typedef struct {
  void *data;
  model_dtype dtype;
  int32_t ndim;
  int64_t shape[MODEL_MOST_DIMENSIONS];
} model_tensor;

// Describes one input or output.
typedef struct {
  const char *name;
  model_dtype dtype;
  int32_t ndim;
  int32_t is_written;  // Every output, and each input that a run changes in place.
  // For an input, the range of each size and the size in the export's example. For an output, a size that varies is
  // -1 in all three. An integer argument is an int64 tensor with ndim 0, and entry 0 describes its value.
  int64_t low[MODEL_MOST_DIMENSIONS], high[MODEL_MOST_DIMENSIONS], example[MODEL_MOST_DIMENSIONS];
} model_info;

typedef struct model_instance model_t;

// Maps the weights in `folder`, and selects kernels for this processor. Returns NULL on failure.
model_t *model_load(const char *folder);
void model_free(model_t *model);

// Sets the thread count for all models of this library. The default is the number of CPUs in the process's affinity
// mask, limited by its CPU quota.
model_status model_set_threads(int count);
int model_cpu_quota(void);  // The cgroup CPU quota in CPUs, rounded up, or 0 if there is none.
const char *model_instruction_set(const model_t *model);

// Returns the SHA-256 digest of "interface" in manifest.json, so that a loader can verify the manifest.
const char *model_interface_digest(void);
int model_input_count(void);
int model_output_count(void);
const model_info *model_input(int index);  // NULL if `index` is out of range.
const model_info *model_output(int index);
int64_t model_bytes(const model_tensor *tensor);  // -1 if its dtype or shape is invalid.

// Sets the dtype and shape of each output, but not its `data`. Reads no input data except integer arguments.
model_status model_output_shapes(const model_tensor *inputs, int input_count, model_tensor *outputs, int output_count);

// The outputs must have the shapes that `model_output_shapes` sets.
model_status model_run(
    model_t *model, const model_tensor *inputs, int input_count, const model_tensor *outputs, int output_count);

// Restores the state, such as a key-value cache, to its value at export.
model_status model_reset(model_t *model);

// Returns the error message of this thread's last failed call.
const char *model_last_error(void);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
