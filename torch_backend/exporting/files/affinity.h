// The set of CPUs that the process may use. Linux keeps an affinity mask for each thread and none for the process, so
// a pinned caller's mask says too little, and a new thread inherits it.
#include <dlfcn.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// Before glibc 2.34 these are in libdl. An OpenMP runtime brings that with it, and this library need not.
#pragma weak dlopen
#pragma weak dlsym
#pragma weak dlclose

enum { MAX_CPUS = 8192 };  // Linux's own limit.
typedef struct { cpu_set_t bits[MAX_CPUS / CPU_SETSIZE]; } CpuMask;

// If the OpenMP runtime `library` has bound the main thread to its first place, add all its places to `mask`. The
// runtime derived them from the mask that the process started with, so they respect taskset.
static void add_openmp_places(void *library, const CpuMask *main_mask, CpuMask *mask) {
  int (*get_place_count)(void) = dlsym(library, "omp_get_num_places");
  int (*get_cpu_count)(int) = dlsym(library, "omp_get_place_num_procs");
  void (*get_cpus)(int, int *) = dlsym(library, "omp_get_place_proc_ids");
  if (!get_place_count || !get_cpu_count || !get_cpus) return;
  CpuMask places = {0};
  for (int place = 0; place < get_place_count(); place++) {
    int cpu_count = get_cpu_count(place), cpus[cpu_count + 1];
    get_cpus(place, cpus);
    for (int i = 0; i < cpu_count; i++) CPU_SET_S(cpus[i], sizeof places, places.bits);
    if (place == 0 && !CPU_EQUAL_S(sizeof places, places.bits, main_mask->bits)) return;
  }
  CPU_OR_S(sizeof *mask, mask->bits, mask->bits, places.bits);
}

// Search the loaded files, because a Python package may load its OpenMP runtime with RTLD_LOCAL, under another name.
static void undo_openmp_binding(const CpuMask *main_mask, CpuMask *mask) {
  int may_bind = getenv("OMP_PROC_BIND") || getenv("OMP_PLACES") || getenv("GOMP_CPU_AFFINITY") || getenv("KMP_AFFINITY");
  FILE *maps = may_bind && dlopen ? fopen("/proc/self/maps", "re") : NULL;
  if (!maps) return;
  char *line = NULL;
  for (size_t capacity = 0; getline(&line, &capacity, maps) > 0;) {
    line[strcspn(line, "\n")] = 0;
    const char *path = strchr(line, '/'), *name = strrchr(line, '/');
    if (!path || !(strstr(name, "/libgomp") || strstr(name, "/libomp") || strstr(name, "/libiomp"))) continue;
    void *library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
    if (!library) continue;
    add_openmp_places(library, main_mask, mask);
    dlclose(library);
  }
  free(line);
  fclose(maps);
}

// Return the CPUs of the main thread, which taskset sets, and of the caller. The mask is empty if neither can be read.
static CpuMask get_process_affinity(void) {
  CpuMask main_mask = {0}, mask = {0};
  sched_getaffinity(getpid(), sizeof main_mask, main_mask.bits);
  sched_getaffinity(0, sizeof mask, mask.bits);
  CPU_OR_S(sizeof mask, mask.bits, mask.bits, main_mask.bits);
  undo_openmp_binding(&main_mask, &mask);
  return mask;
}
