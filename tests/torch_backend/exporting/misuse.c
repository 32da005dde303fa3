// Calls the export of test_output_directory.py with invalid arguments, then with valid ones from several threads.
#include <assert.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

#define EXPECT_ERROR(call, status, message) assert((call) == status && strstr(model_last_error(), message))
enum { ROWS = 200, COLUMNS = 300 };

static model_t *model;
static int64_t ids[ROWS];
static float scale[COLUMNS], expected[ROWS][COLUMNS];
static const model_tensor INPUTS[] = {{ids, MODEL_INT64, 1, {ROWS}}, {scale, MODEL_FLOAT32, 1, {COLUMNS}}};

static void *run_repeatedly(void *directory) {
  model_t *thread_model = model_load(directory);
  model_tensor out = {malloc(sizeof expected), MODEL_FLOAT32, 2, {ROWS, COLUMNS}};
  assert(thread_model && !*model_last_error());
  for (int iteration = 0; iteration < 50; iteration++) {
    memset(out.data, 0, sizeof expected);
    assert(!model_run(iteration % 2 ? thread_model : model, INPUTS, 2, &out, 1) && !memcmp(out.data, expected, sizeof expected));
  }
  free(out.data), model_free(thread_model);
  return NULL;
}

int main(int count, char **arguments) {
  EXPECT_ERROR(model_load("/no such directory"), NULL, "No such file");
  EXPECT_ERROR(model_load(NULL), NULL, "NULL");
  assert(count == 2 && (model = model_load(arguments[1])));
  assert(model_input(0)->low[0] == 17 && model_input(0)->high[0] == 500 && !model_input(2) && !model_output(-1));
  assert(model_output(0)->low[0] == -1 && model_output(0)->low[1] == COLUMNS);

  for (int i = 0; i < COLUMNS; i++) scale[i] = i, ids[i % ROWS] = i % 10;
  model_tensor in[] = {INPUTS[0], INPUTS[1]}, out = {.data = expected};
  EXPECT_ERROR(model_run(model, in, 2, &out, 1), MODEL_BAD_DTYPE, "the output");
  assert(!model_output_shapes(in, 2, &out, 1) && model_bytes(&out) == sizeof expected);
  EXPECT_ERROR(model_run(NULL, in, 2, &out, 1), MODEL_BAD_ARGUMENT, "NULL");
  EXPECT_ERROR(model_run(model, NULL, 2, &out, 1), MODEL_BAD_ARGUMENT, "NULL");
  EXPECT_ERROR(model_run(model, in, 1, &out, 1), MODEL_BAD_ARGUMENT, "2 inputs");
  EXPECT_ERROR(model_set_threads(0), MODEL_BAD_ARGUMENT, "threads");
#define EXPECT_ERROR_WITH(field, value, status, message) { \
    __typeof__(field) old = field; field = value; EXPECT_ERROR(model_run(model, in, 2, &out, 1), status, message); field = old; }
  EXPECT_ERROR_WITH(in[0].data, NULL, MODEL_BAD_ARGUMENT, "no data")
  EXPECT_ERROR_WITH(in[0].dtype, 99, MODEL_BAD_DTYPE, "an unknown one")
  EXPECT_ERROR_WITH(in[0].ndim, -5, MODEL_BAD_ARGUMENT, "dimensions")
  EXPECT_ERROR_WITH(in[0].shape[0], INT64_MIN, MODEL_BAD_ARGUMENT, "out of its range")
  EXPECT_ERROR_WITH(out.shape[0], ROWS - 1, MODEL_BAD_ARGUMENT, "wrong shape")
  EXPECT_ERROR_WITH(out.data, scale, MODEL_BAD_ARGUMENT, "overlap")
  EXPECT_ERROR_WITH(ids[ROWS - 1], INT64_MAX, MODEL_BAD_INDEX, "aten.embedding")

  assert(!model_set_threads(3) && !model_run(model, in, 2, &out, 1));
  pthread_t threads[4];
  for (int i = 0; i < 4; i++) assert(!pthread_create(&threads[i], NULL, run_repeatedly, arguments[1]));
  for (int i = 0; i < 4; i++) pthread_join(threads[i], NULL);
  model_free(model), model_free(NULL);
  return 0;
}
