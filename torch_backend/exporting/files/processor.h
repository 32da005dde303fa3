// CPU feature detection. Each constant is the feature's name in Linux's /proc/cpuinfo, in capitals.
#ifdef __x86_64__
#include <cpuid.h>

enum {
  HAS_PNI = 1 << 0, HAS_SSSE3 = 1 << 1, HAS_SSE4_1 = 1 << 2, HAS_SSE4_2 = 1 << 3, HAS_POPCNT = 1 << 4,
  HAS_CX16 = 1 << 5, HAS_LAHF_LM = 1 << 6, HAS_XSAVE = 1 << 7, HAS_AVX = 1 << 8, HAS_AVX2 = 1 << 9, HAS_FMA = 1 << 10,
  HAS_F16C = 1 << 11, HAS_MOVBE = 1 << 12, HAS_ABM = 1 << 13, HAS_BMI1 = 1 << 14, HAS_BMI2 = 1 << 15,
  HAS_AVX_VNNI = 1 << 16, HAS_AVX512F = 1 << 17, HAS_AVX512DQ = 1 << 18, HAS_AVX512CD = 1 << 19, HAS_AVX512BW = 1 << 20,
  HAS_AVX512VL = 1 << 21, HAS_AVX512_VNNI = 1 << 22, HAS_AVX512_BF16 = 1 << 23
};
enum { EAX, EBX, ECX, EDX };

// Return one register of a CPUID leaf, or 0 if the processor does not implement `leaf` or `subleaf`.
static unsigned read_cpuid(unsigned leaf, unsigned subleaf, int register_index) {
  unsigned registers[4];
  if (subleaf > 0 && subleaf > read_cpuid(leaf, 0, EAX)) return 0;  // Subleaf 0 reports the maximum subleaf.
  if (!__get_cpuid_count(leaf, subleaf, &registers[EAX], &registers[EBX], &registers[ECX], &registers[EDX])) return 0;
  return registers[register_index];
}

// Return XCR0, the mask of the register state that the operating system saves.
static unsigned read_enabled_state(void) {
  enum { OSXSAVE_BIT = 27 };
  unsigned low = 0, high;
  if (read_cpuid(1, 0, ECX) >> OSXSAVE_BIT & 1) __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

static int detect_features(void) {
  enum { YMM = 0x6, ZMM = 0xe6 };
  static const struct { unsigned feature, leaf, subleaf, register_index, bit, required_state; } CHECKS[] = {
      {HAS_PNI, 1, 0, ECX, 0},               {HAS_SSSE3, 1, 0, ECX, 9},            {HAS_FMA, 1, 0, ECX, 12, YMM},
      {HAS_CX16, 1, 0, ECX, 13},             {HAS_SSE4_1, 1, 0, ECX, 19},          {HAS_SSE4_2, 1, 0, ECX, 20},
      {HAS_MOVBE, 1, 0, ECX, 22},            {HAS_POPCNT, 1, 0, ECX, 23},          {HAS_XSAVE, 1, 0, ECX, 26},
      {HAS_AVX, 1, 0, ECX, 28, YMM},         {HAS_F16C, 1, 0, ECX, 29, YMM},       {HAS_BMI1, 7, 0, EBX, 3},
      {HAS_AVX2, 7, 0, EBX, 5, YMM},         {HAS_BMI2, 7, 0, EBX, 8},             {HAS_AVX512F, 7, 0, EBX, 16, ZMM},
      {HAS_AVX512DQ, 7, 0, EBX, 17, ZMM},    {HAS_AVX512CD, 7, 0, EBX, 28, ZMM},   {HAS_AVX512BW, 7, 0, EBX, 30, ZMM},
      {HAS_AVX512VL, 7, 0, EBX, 31, ZMM},    {HAS_AVX512_VNNI, 7, 0, ECX, 11, ZMM}, {HAS_AVX_VNNI, 7, 1, EAX, 4, YMM},
      {HAS_AVX512_BF16, 7, 1, EAX, 5, ZMM},  {HAS_LAHF_LM, 0x80000001, 0, ECX, 0}, {HAS_ABM, 0x80000001, 0, ECX, 5},
  };
  unsigned enabled_state = read_enabled_state(), features = 0, value = 0;
  for (unsigned i = 0; i < sizeof CHECKS / sizeof *CHECKS; i++) {
    // CPUID traps to the hypervisor in a virtual machine, so consecutive checks of one register share a read.
    if (i == 0 || CHECKS[i].leaf != CHECKS[i - 1].leaf || CHECKS[i].subleaf != CHECKS[i - 1].subleaf ||
        CHECKS[i].register_index != CHECKS[i - 1].register_index)
      value = read_cpuid(CHECKS[i].leaf, CHECKS[i].subleaf, CHECKS[i].register_index);
    if (value >> CHECKS[i].bit & 1 && !(CHECKS[i].required_state & ~enabled_state)) features |= CHECKS[i].feature;
  }
  return features;
}

static int is_intel(void) { return read_cpuid(0, 0, EBX) == signature_INTEL_ebx; }
#else
#include <sys/auxv.h>

enum { HAS_ASIMD = 1 << 0, HAS_CRC32 = 1 << 1, HAS_ATOMICS = 1 << 2, HAS_ASIMDRDM = 1 << 3, HAS_ASIMDDP = 1 << 4, HAS_BF16 = 1 << 5 };

static int detect_features(void) {
  static const struct { unsigned feature, entry, bit; } CHECKS[] = {
      {HAS_ASIMD, AT_HWCAP, 1},     {HAS_CRC32, AT_HWCAP, 7},    {HAS_ATOMICS, AT_HWCAP, 8},
      {HAS_ASIMDRDM, AT_HWCAP, 12}, {HAS_ASIMDDP, AT_HWCAP, 20}, {HAS_BF16, AT_HWCAP2, 14},
  };
  int features = 0;
  for (unsigned i = 0; i < sizeof CHECKS / sizeof *CHECKS; i++)
    if (getauxval(CHECKS[i].entry) >> CHECKS[i].bit & 1) features |= CHECKS[i].feature;
  return features;
}

static int is_intel(void) { return 0; }
#endif
