// Submits each launch of a table (see base.py and launcher.py) to the driver. CUDA and HIP differ only in names.
typedef long long i64;

typedef struct {
  int (*launch)(void *function, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned,
                unsigned shared_bytes, void *stream, void **arguments, void **extra);
  int (*get_current)(i64 *context), (*set_current)(i64 context);
  i64 context;  // CUDA's context, or HIP's device index.
} Driver;

typedef struct {
  const Driver *driver;
  void *stream;
  i64 arena, first_launch, values[];  // Launches before `first_launch` were submitted by an earlier call.
} Call;

typedef struct {
  i64 shared_bytes;
  void *function;
} Variant;

enum { UNALIGNED = 1, LONG_INDICES = 2, VARIANT_COUNT = 4, ALIGNMENT = 16, MAX_INT32 = 0x7fffffff, INVALID_VALUE = 1 };

static i64 read_operand(const i64 **table, const Call *call) {
  const i64 *words = *table;
  *table += 3;
  return (words[0] < 0 ? 0 : call->values[words[0]]) + words[1] + (words[2] ? call->arena : 0);
}

static int launch_all(const i64 *table, const Call *call) {
  read_operand(&table, call);  // The size of the arena.
  for (i64 count = *table++, index = 0; index < count; index++) {
    const Variant *variants = (const Variant *)*table++;
    i64 threads = *table++, buffer_count = *table++, null_count = *table++;
    i64 blocks = read_operand(&table, call), max_index = read_operand(&table, call);
    i64 argument_count = *table++, low_bits = 0;
    i64 arguments[argument_count + null_count + 1];
    void *addresses[argument_count + null_count + 1];
    for (i64 i = 0; i < argument_count + null_count; i++) {
      arguments[i] = i < argument_count ? read_operand(&table, call) : 0;
      addresses[i] = &arguments[i];
      if (i < buffer_count) low_bits |= arguments[i];
    }
    if (index < call->first_launch || blocks <= 0) continue;
    if (blocks > MAX_INT32) return INVALID_VALUE;
    int variant = (low_bits % ALIGNMENT ? UNALIGNED : 0) | (max_index > MAX_INT32 ? LONG_INDICES : 0);
    if (!variants[variant].function) return -1 - (index * VARIANT_COUNT + variant);
    int error = call->driver->launch(variants[variant].function, blocks, 1, 1, threads, 1, 1,
                                     variants[variant].shared_bytes, call->stream, addresses, 0);
    if (error) return error;
  }
  return 0;
}

// Returns 0, the driver's error code, or a negative number that encodes which variant of which launch must be compiled first.
int uopc_launch(const i64 *table, const Call *call) {
  const Driver *driver = call->driver;
  i64 current = 0;
  int status = driver->get_current(&current);
  if (status || (current != driver->context && (status = driver->set_current(driver->context)))) return status;
  status = launch_all(table, call);
  if (current != driver->context) driver->set_current(current);
  return status;
}
