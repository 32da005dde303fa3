typedef _Bool bool; typedef u16 f16; typedef u16 bf16;  // 16-bit floats are stored as their bits.
static const char ZERO_BUFFER[512];  // The source of masked-out loads.
#define VECTOR(T, N) typedef T T##x##N __attribute__((vector_size(sizeof(T) * N), aligned(1), may_alias))
#define LANES(v) (int)(sizeof(v) / sizeof((v)[0]))
#define FOR_EACH_LANE(v) _Pragma("GCC unroll 32") for (int l_ = 0; l_ < LANES(v); l_++)
#define CONVERT __builtin_convertvector
#define SHUFFLE __builtin_shufflevector
#define SPLAT(V, x) ((V)((__typeof__(((V){0})[0]))(x) - (V){0}))
#define BITCAST(T, x) ({ __auto_type from_ = (x); T to_; __builtin_memcpy(&to_, &from_, sizeof to_); to_; })
#define MAP1(V, f, a) ({ V r_, a_ = (a); FOR_EACH_LANE(r_) r_[l_] = f(a_[l_]); r_; })
#define MAP2(V, f, a, b) ({ V r_, a_ = (a), b_ = (b); FOR_EACH_LANE(r_) r_[l_] = f(a_[l_], b_[l_]); r_; })
#ifdef __clang__
#define PERMUTE(V, bits, v, i) ((V)__builtin_ia32_permvarsi##bits((__typeof__(i))(v), i))
#else
#define PERMUTE(V, bits, v, i) __builtin_shuffle(v, i)
#endif
// The dot products take full registers of 32-bit words. Their built-ins differ between compilers and releases.
#define VECTOR_CAST(T, v) (T __attribute__((vector_size(sizeof(v)))))(v)
#define ASM_ACCUMULATE(text, constraint, a, b, c) ({ __auto_type c_ = (c); __asm__(text : "+" constraint(c_) : constraint(a), constraint(b)); c_; })
#define WIDEN_INT8(V, x) ({ __auto_type x_ = (x); BITCAST(V, CONVERT(BITCAST(i8 __attribute__((vector_size(sizeof x_))), x_), i16 __attribute__((vector_size(sizeof(V)))))); })
#ifdef __aarch64__
#define DOT2(a, b, c) ASM_ACCUMULATE("bfdot %0.4s, %1.8h, %2.8h", "w", a, b, c)
#define DOT4(a, b, c) ASM_ACCUMULATE("sdot %0.4s, %1.16b, %2.16b", "w", a, b, c)
#elif defined __AVX512F__
#if __clang_major__ >= 16
#define DOT2(a, b, c) __builtin_ia32_dpbf16ps_512(c, VECTOR_CAST(__bf16, a), VECTOR_CAST(__bf16, b))
#else
#define DOT2(a, b, c) ASM_ACCUMULATE("vdpbf16ps %2, %1, %0", "v", a, b, c)
#endif
#define DOT4_UNSIGNED(a, b, c) ASM_ACCUMULATE("vpdpbusd %2, %1, %0", "v", a, b, c)
#define DOT2_INT16(a, b, c) ({ __typeof__(c) p_; __asm__("vpmaddwd %2, %1, %0" : "=v"(p_) : "v"(a), "v"(b)); p_ + (c); })
#else
#define DOT4_UNSIGNED(a, b, c) ASM_ACCUMULATE("%{vex%} vpdpbusd %2, %1, %0", "x", a, b, c)
#define DOT2_INT16(a, b, c) ((__typeof__(c))__builtin_ia32_pmaddwd256(VECTOR_CAST(i16, a), VECTOR_CAST(i16, b)) + (c))
#endif
// A vector of bools is a vector of i32, with every bit of a true lane set.
#define SCATTER(p, m, i, v) FOR_EACH_LANE(m) if ((m)[l_]) (p)[(i)[l_]] = (v)[l_]
#if __has_builtin(__builtin_masked_load)
#define MASK_BITS(m) CONVERT((m) < 0, bool __attribute__((ext_vector_type(LANES(m)))))
#define EXT_VECTOR(v) __typeof__((v)[0]) __attribute__((ext_vector_type(LANES(v))))
#define SELECT(V, m, a, b) ((V)(MASK_BITS(m) ? (EXT_VECTOR((V){0}))(a) : (EXT_VECTOR((V){0}))(b)))
#define ANY(m) __builtin_reduce_or(MASK_BITS(m))
#define MASKED_LOAD(V, p, m) ((V)__builtin_masked_load(MASK_BITS(m), p, (EXT_VECTOR((V){0})){0}))
#ifdef __AVX512F__
#define LOAD MASKED_LOAD
#else  // There is no masked load of narrow elements, and most masks are true in every lane.
#define LOAD(V, p, m) (sizeof((V){0}[0]) < 4 && __builtin_expect(!ANY(~(m)), 1) ? *(const V *)(p) : MASKED_LOAD(V, p, m))
#endif
#ifdef __AVX512F__  // Clang 22 stores extra lanes if it narrows a value under a mask that is known to have one active lane.
#define OPAQUE_MASK(bits) ({ union { u64 word; __typeof__(bits) lanes; } u_ = {0}; u_.lanes = (bits); __asm__("" : "+r"(u_.word)); u_.lanes; })
#else
#define OPAQUE_MASK(bits) bits
#endif
#define STORE(p, m, v) __builtin_masked_store(OPAQUE_MASK(MASK_BITS(m)), (EXT_VECTOR(v))(v), p)
#define GATHER(V, p, m, i) ((V)__builtin_masked_gather(MASK_BITS(m), (EXT_VECTOR(i))(i), p, (EXT_VECTOR((V){0})){0}))
#define FMA(V, f, a, b, c) __builtin_elementwise_fma(a, b, c)
#define NATIVE(V, name, f, a) __builtin_elementwise_##name(a)
#else
#define SELECT(V, m, a, b) ({ typedef __typeof__((V){0} < (V){0}) I_; I_ m_ = CONVERT(m, I_); (V)((m_ & (I_)(a)) | (~m_ & (I_)(b))); })
#define ANY(m) ({ int any_ = 0; FOR_EACH_LANE(m) any_ |= (m)[l_]; any_; })
#define LOAD(V, p, m) ({ V r_ = {0}; if (!ANY(~(m))) r_ = *(const V *)(p); else FOR_EACH_LANE(r_) if ((m)[l_]) r_[l_] = (p)[l_]; r_; })
#define STORE(p, m, v) FOR_EACH_LANE(m) if ((m)[l_]) (p)[l_] = (v)[l_]
#define GATHER(V, p, m, i) ({ V r_ = {0}; FOR_EACH_LANE(r_) if ((m)[l_]) r_[l_] = (p)[(i)[l_]]; r_; })
#define FMA(V, f, a, b, c) ({ V r_, a_ = (a), b_ = (b), c_ = (c); FOR_EACH_LANE(r_) r_[l_] = f(a_[l_], b_[l_], c_[l_]); r_; })
#define NATIVE(V, name, f, a) MAP1(V, f, a)
#endif
#ifdef __AVX512F__
#define STORE_FIRST(p, n, m, v) STORE(p, m, v)
#else  // An AVX2 masked store takes about 40 cycles on AMD processors.
#define STORE_FIRST(p, n, m, v) ({ __auto_type v_ = (v); i64 n_ = (n), offset_ = 0; \
  if (n_ >= LANES(v_)) __builtin_memcpy(p, &v_, sizeof v_); \
  else if (n_ > 0) { STORE_CHUNK(p, 32) STORE_CHUNK(p, 16) STORE_CHUNK(p, 8) STORE_CHUNK(p, 4) STORE_CHUNK(p, 2) STORE_CHUNK(p, 1) } })
#define STORE_CHUNK(p, k) if (k < LANES(v_) && n_ & k) __builtin_memcpy(p + offset_, (char *)&v_ + offset_ * sizeof v_[0], k * sizeof v_[0]), offset_ += k;
#endif
#if defined __clang__ || !defined __F16C__
#define F16_VECTOR(v) __fp16 __attribute__((vector_size(2 * LANES(v))))
#define FROM_F16(x, V) CONVERT((F16_VECTOR(x))(x), V)
#define TO_F16(x, V) ((V)CONVERT(x, F16_VECTOR(x)))
#else  // gcc converts float16 one lane at a time, unless the code calls the F16C built-ins.
#ifdef __AVX512F__
#define WIDTH 16
#define PH2PS(h) __builtin_ia32_vcvtph2ps512_mask(h, (f32xWIDTH){0}, -1, 4)
#define PS2PH(x) __builtin_ia32_vcvtps2ph512_mask(x, 0, (i16xWIDTH){0}, -1)
#else
#define WIDTH 8
#define PH2PS(h) __builtin_ia32_vcvtph2ps256(h)
#define PS2PH(x) __builtin_ia32_vcvtps2ph256(x, 0)
#endif
VECTOR(f32, WIDTH); VECTOR(i16, WIDTH);
#define CONVERT_IN_CHUNKS(f, A, B, x, V) ({ enum { N_ = (LANES(x) + WIDTH - 1) / WIDTH }; \
  union { __typeof__(x) all; A part[N_]; } a_ = {x}; union { V all; B part[N_]; } b_; \
  FOR_EACH_LANE(b_.part) b_.part[l_] = f(a_.part[l_]); b_.all; })
#define FROM_F16(x, V) CONVERT_IN_CHUNKS(PH2PS, i16xWIDTH, f32xWIDTH, x, V)
#define TO_F16(x, V) CONVERT_IN_CHUNKS(PS2PH, f32xWIDTH, i16xWIDTH, x, V)
#endif
