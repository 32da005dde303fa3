// Replaces a vendor's prelude, so that generated kernels compile for the CPU. emulated_driver.c runs them.
struct Machine { unsigned thread, block, warp, errors; void (*barrier)(); unsigned (*shuffle)(unsigned, unsigned); };
extern "C" { Machine *machine; }
#define DEVICE static inline
#define KERNEL(threads) extern "C" void
#define SHARED alignas(16) static
#define THREAD (machine->warp = WARP, machine->thread)
#define BLOCK machine->block
#define barrier machine->barrier
#define shuffle machine->shuffle
#define stream(element, value) *(element) = (value)
#define fail(message) machine->errors++
template <class T> T compare_and_swap(T *word, T expected, T desired) { T previous = *word; if (previous == expected) *word = desired; return previous; }
template <class T> void atomic_add(T *element, T value) { *element += value; }

#define UNARY(name) extern "C" float name##f(float); extern "C" double name(double);
#define BINARY(name) extern "C" float name##f(float, float); extern "C" double name(double, double);
UNARY(fabs) UNARY(sqrt) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint) UNARY(exp) UNARY(exp2) UNARY(expm1)
UNARY(log) UNARY(log2) UNARY(log10) UNARY(log1p) UNARY(erf) UNARY(erfc) UNARY(lgamma) UNARY(sin) UNARY(cos) UNARY(tan)
UNARY(asin) UNARY(acos) UNARY(atan) UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh)
BINARY(pow) BINARY(atan2) BINARY(hypot) BINARY(fmod) BINARY(copysign) BINARY(nextafter)
#define fmaf __builtin_fmaf
#define fma __builtin_fma
#define __ocml_fmod_f64 fmod
#define __ocml_lgamma_f64 lgamma
static inline double erfinv(double y) {
  double low = -6, high = 6, x = 0;
  if (!(fabs(y) < 1)) return fabs(y) == 1 ? y / 0.0 : 0.0 / 0.0;
  for (int step = 0; step < 200 && y; step++) (erf(x) < y ? low : high) = x, x = (low + high) / 2;
  return x;
}
#define erfinvf erfinv
#undef UNARY
#undef BINARY

static inline float flush_denormal(float x) { return fabsf(x) < 0x1p-126f ? 0 : x; }
static inline float quick_exp2(float x) { return flush_denormal(exp2f(x)); }
static inline float quick_log2(float x) { return log2f(x); }
static inline float quick_inverse(float x) { return flush_denormal(1 / flush_denormal(x)); }
static inline float quick_divide(float a, float b) { return a / b; }
static inline float larger(float a, float b) { return a > b || a != a ? a : b; }
static inline float smaller(float a, float b) { return a < b || a != a ? a : b; }
static inline float from_f16(unsigned short x) { return __builtin_bit_cast(_Float16, x); }
static inline unsigned short to_f16(float x) { return __builtin_bit_cast(unsigned short, (_Float16)x); }
static inline unsigned to_bf16(float x) {
  unsigned bits = __builtin_bit_cast(unsigned, x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
static inline unsigned f16_pair(float low, float high) { return to_f16(low) | (unsigned)to_f16(high) << 16; }
static inline unsigned bf16_pair(float low, float high) { return to_bf16(low) | to_bf16(high) << 16; }
