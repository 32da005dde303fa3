#ifndef DEVICE
#define DEVICE static __device__ __forceinline__
#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads)
#define SHARED __shared__ __align__(16)
#define THREAD threadIdx.x
#define BLOCK blockIdx.x
#define barrier __syncthreads
#define shuffle(word, source) __shfl_sync(~0u, word, source)
#define compare_and_swap atomicCAS
#define atomic_add atomicAdd
#define stream __stcs
#define fail(message) __assertfail(message, "uopc", 0, __func__, 1)
extern "C" __device__ void __assertfail(const char *, const char *, unsigned, const char *, decltype(sizeof 0));
#define PTX(T, type, name, parameters, text, ...) DEVICE T name parameters { T r; asm(text : "=" type(r) : __VA_ARGS__); return r; }
PTX(f32, "f", quick_exp2, (f32 x), "ex2.approx.ftz.f32 %0, %1;", "f"(x))
PTX(f32, "f", quick_log2, (f32 x), "lg2.approx.f32 %0, %1;", "f"(x))
PTX(f32, "f", quick_inverse, (f32 x), "rcp.approx.ftz.f32 %0, %1;", "f"(x))
PTX(f32, "f", quick_divide, (f32 a, f32 b), "div.full.f32 %0, %1, %2;", "f"(a), "f"(b))
PTX(f32, "f", from_f16, (u16 x), "cvt.f32.f16 %0, %1;", "h"(x))
PTX(u16, "h", to_f16, (f32 x), "cvt.rn.f16.f32 %0, %1;", "f"(x))
// From sm_80 on.
PTX(f32, "f", larger, (f32 a, f32 b), "max.NaN.f32 %0, %1, %2;", "f"(a), "f"(b))
PTX(f32, "f", smaller, (f32 a, f32 b), "min.NaN.f32 %0, %1, %2;", "f"(a), "f"(b))
PTX(u32, "r", f16_pair, (f32 low, f32 high), "cvt.rn.f16x2.f32 %0, %1, %2;", "f"(high), "f"(low))
PTX(u32, "r", bf16_pair, (f32 low, f32 high), "cvt.rn.bf16x2.f32 %0, %1, %2;", "f"(high), "f"(low))
#endif
