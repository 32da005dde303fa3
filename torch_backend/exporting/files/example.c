// Runs the model on zeros, at the sizes of the export's example. Build it in this directory:
//
//     cc example.c libmodel.so -Wl,-rpath,'$ORIGIN',--disable-new-dtags -o example && ./example .
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

static void require(int condition) {
  if (condition) return;
  fprintf(stderr, "%s\n", model_last_error());
  exit(1);
}

int main(int argc, char **argv) {
  model_t *model = model_load(argc > 1 ? argv[1] : ".");
  require(model != NULL);

  int input_count = model_input_count(), output_count = model_output_count();
  model_tensor *inputs = calloc(input_count + output_count, sizeof *inputs), *outputs = inputs + input_count;
  for (int i = 0; i < input_count; i++) {
    const model_info *info = model_input(i);
    inputs[i].dtype = info->dtype;
    inputs[i].ndim = info->ndim;
    for (int d = 0; d < info->ndim; d++) inputs[i].shape[d] = info->example[d];
    inputs[i].data = calloc(1, model_bytes(&inputs[i]));
    if (info->dtype == MODEL_INT64 && info->ndim == 0) *(int64_t *)inputs[i].data = info->example[0];
  }

  require(model_output_shapes(inputs, input_count, outputs, output_count) == MODEL_OK);
  for (int i = 0; i < output_count; i++) outputs[i].data = malloc(model_bytes(&outputs[i]));
  require(model_run(model, inputs, input_count, outputs, output_count) == MODEL_OK);

  for (int i = 0; i < output_count; i++) {
    printf("%s: [", model_output(i)->name);
    for (int d = 0; d < outputs[i].ndim; d++) printf(d ? ", %lld" : "%lld", (long long)outputs[i].shape[d]);
    printf("]");
    if (outputs[i].dtype == MODEL_FLOAT32 && model_bytes(&outputs[i])) printf(" %g ...", *(float *)outputs[i].data);
    printf("\n");
  }

  for (int i = 0; i < input_count + output_count; i++) free(inputs[i].data);
  free(inputs);
  model_free(model);
  return 0;
}
