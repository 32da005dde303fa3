// run DIRECTORY CALLS RESULTS SECONDS: makes each call in the file CALLS, writes the outputs, and prints times.
// In both files a tensor is its model_tensor header followed by its data. Each call is repeated for SECONDS.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "model.h"

static double get_seconds(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

static void require(int condition) {
  if (!condition) fprintf(stderr, "%s\n", model_last_error()), exit(1);
}

static void print_memory(void) {
  FILE *status = fopen("/proc/self/status", "r");
  for (char line[256]; fgets(line, sizeof line, status);)
    if (!strncmp(line, "VmRSS:", 6) || !strncmp(line, "RssAnon:", 8)) printf("%s", line);
  fclose(status);
}

int main(int argc, char **argv) {
  FILE *calls = fopen(argv[2], "rb"), *results = fopen(argv[3], "wb");
  int inputs = model_input_count(), outputs = model_output_count();
  model_tensor in[inputs], out[outputs];
  model_t *model = NULL;
  for (int call = 0; ungetc(fgetc(calls), calls) != EOF; call++) {
    for (model_tensor *x = in; x < in + inputs; x++) {
      require(fread(x, sizeof *x, 1, calls));
      fread(x->data = malloc(model_bytes(x)), 1, model_bytes(x), calls);
    }
    double start = get_seconds();
    require((model = model ? model : model_load(argv[1])) != NULL);
    require(!model_output_shapes(in, inputs, out, outputs));
    for (model_tensor *y = out; y < out + outputs; y++) y->data = malloc(model_bytes(y));
    require(!model_run(model, in, inputs, out, outputs));
    if (!call) printf("first: %g\n", get_seconds() - start), print_memory();
    for (model_tensor *y = out; y < out + outputs; y++)
      fwrite(y, sizeof *y, 1, results), fwrite(y->data, 1, model_bytes(y), results);
    long runs = 0;
    for (start = get_seconds(); get_seconds() - start < atof(argv[4]);)
      for (long end = runs + runs / 8 + 1; runs < end; runs++) require(!model_run(model, in, inputs, out, outputs));
    if (runs) printf("call%d: %g\n", call, (get_seconds() - start) / runs);
    for (int i = 0; i < inputs + outputs; i++) free(i < inputs ? in[i].data : out[i - inputs].data);
  }
  model_free(model);
  return fclose(results);
}
