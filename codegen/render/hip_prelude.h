#ifndef DEVICE
#define DEVICE static inline __attribute__((device, always_inline))
#define KERNEL(threads) extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, threads))) void
#define SHARED __attribute__((shared, aligned(16)))
#define THREAD __builtin_amdgcn_workitem_id_x()
#define BLOCK __builtin_amdgcn_workgroup_id_x()
#define shuffle(word, source) (u32)__builtin_amdgcn_ds_bpermute((source) % WARP * 4, word)
#define atomic_add(element, value) __atomic_fetch_add(element, value, __ATOMIC_RELAXED)
#define stream(element, value) __builtin_nontemporal_store(value, element)
#define fail(message) __builtin_trap()
DEVICE void barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
template <class Word> DEVICE Word compare_and_swap(Word *word, Word expected, Word next) {
  __atomic_compare_exchange_n(word, &expected, next, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return expected;
}
DEVICE f32 from_f16(u16 x) { return __builtin_bit_cast(_Float16, x); }
DEVICE u16 to_f16(f32 x) { return __builtin_bit_cast(u16, (_Float16)x); }
// From the device library that hiprtc links.
extern "C" __attribute__((device)) f64 __ocml_fmod_f64(f64, f64), __ocml_lgamma_f64(f64);
#endif
