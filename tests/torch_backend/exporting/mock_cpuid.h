// Replaces CPUID and XGETBV. The processor has every feature, and the environment sets its vendor and maximum subleaf.
#define _GNU_SOURCE
#include <cpuid.h>
#include <stdlib.h>

static int mock_cpuid(unsigned leaf, unsigned subleaf, unsigned *eax, unsigned *ebx, unsigned *ecx, unsigned *edx) {
  *eax = *ebx = *ecx = *edx = ~0u;
  if (leaf == 0) *ebx = *getenv("MOCK_VENDOR") == 'I' ? signature_INTEL_ebx : signature_AMD_ebx;
  if (leaf == 7 && subleaf == 0) *eax = atoi(getenv("MOCK_MAX_SUBLEAF"));
  return 1;
}

#define __get_cpuid_count mock_cpuid
__asm__(".macro xgetbv\nmovl $0xe7, %eax\n.endm");
