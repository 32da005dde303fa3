// The CPU quota of the process's control groups, which is how a container's CPU limit is enforced. A quota here is a
// number of CPUs, rounded up, and 0 means that there is none.
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifndef FILESYSTEM_ROOT  // The directory that holds /proc and /sys.
#define FILESYSTEM_ROOT ""
#endif

static int combine_quotas(int a, int b) { return a && (!b || a < b) ? a : b; }

// Read up to two integers from a file. `first` and `second` stay unchanged if it is missing or holds "max".
static void read_integers(const char *directory, const char *name, long long *first, long long *second) {
  char path[PATH_MAX + 32];
  snprintf(path, sizeof path, "%s/%s", directory, name);
  FILE *file = fopen(path, "re");
  if (!file) return;
  if (fscanf(file, "%lld", first) == 1 && second) fscanf(file, "%lld", second);
  fclose(file);
}

static int read_group_quota(const char *directory) {
  long long quota = 0, period = 0;
  read_integers(directory, "cpu.max", &quota, &period);        // Version 2.
  read_integers(directory, "cpu.cfs_quota_us", &quota, NULL);  // Version 1, where -1 means no quota.
  read_integers(directory, "cpu.cfs_period_us", &period, NULL);
  if (quota <= 0 || period <= 0) return 0;
  long long cpu_count = (quota - 1) / period + 1;
  return cpu_count < INT_MAX ? cpu_count : INT_MAX;
}

// Return the smallest quota of `group` and its ancestors, in the hierarchy that is mounted at `mount_point`.
static int read_hierarchy_quota(const char *mount_point, const char *group) {
  char directory[PATH_MAX];
  if (snprintf(directory, sizeof directory, "%s%s%s", FILESYSTEM_ROOT, mount_point, group) >= PATH_MAX) return 0;
  char *relative_path = directory + strlen(FILESYSTEM_ROOT) + strlen(mount_point);
  int quota = read_group_quota(directory);
  for (char *separator; (separator = strrchr(relative_path, '/'));) {
    *separator = 0;
    quota = combine_quotas(quota, read_group_quota(directory));
  }
  return quota;
}

static int has_cpu_controller(const char *list) {
  for (const char *item = list; (item = strstr(item, "cpu")); item++)
    if ((item == list || item[-1] == ',') && (!item[3] || item[3] == ',')) return 1;
  return 0;
}

// Decode in place the octal escapes that mountinfo uses for whitespace and backslashes.
static char *unescape_path(char *path) {
  char *destination = path;
  for (const char *source = path; *source; destination++) {
    unsigned code;
    int is_escape = *source == '\\' && strspn(source + 1, "01234567") >= 3 && sscanf(source + 1, "%3o", &code) == 1;
    *destination = is_escape ? code : *source;
    source += is_escape ? 4 : 1;
  }
  *destination = 0;
  return path;
}

// Return the quota of `group` in each mount of its hierarchy. A container may mount only a subtree, `mount_root`.
static int read_mounted_quota(const char *group, int is_version_2) {
  FILE *mounts = fopen(FILESYSTEM_ROOT "/proc/self/mountinfo", "re");
  if (!mounts) return 0;
  int quota = 0;
  char *line = NULL, mount_root[PATH_MAX], mount_point[PATH_MAX], type[16], options[256];
  for (size_t capacity = 0; getline(&line, &capacity, mounts) > 0;) {
    const char *tail = strstr(line, " - ");
    if (!tail || sscanf(tail, " - %15s %*s %255s", type, options) != 2) continue;
    if (is_version_2 ? strcmp(type, "cgroup2") : strcmp(type, "cgroup") || !has_cpu_controller(options)) continue;
    if (sscanf(line, "%*s %*s %*s %4095s %4095s", mount_root, mount_point) != 2) continue;
    size_t length = strcmp(unescape_path(mount_root), "/") ? strlen(mount_root) : 0;
    if (strncmp(group, mount_root, length) || (group[length] && group[length] != '/')) continue;
    quota = combine_quotas(quota, read_hierarchy_quota(unescape_path(mount_point), group + length));
  }
  free(line);
  fclose(mounts);
  return quota;
}

static int read_process_quota(void) {
  FILE *groups = fopen(FILESYSTEM_ROOT "/proc/self/cgroup", "re");
  if (!groups) return 0;
  int quota = 0;
  char *line = NULL;
  for (size_t capacity = 0; getline(&line, &capacity, groups) > 0;) {  // Each line is ID:CONTROLLERS:GROUP.
    line[strcspn(line, "\n")] = 0;
    char *group = line;
    strsep(&group, ":");
    const char *controllers = strsep(&group, ":");
    if (!group || (*controllers && !has_cpu_controller(controllers))) continue;
    int is_version_2 = !*controllers;
    quota = combine_quotas(quota, read_mounted_quota(group, is_version_2));
    // A sandbox may provide the files at the standard location without a mount that mountinfo lists as a cgroup.
    quota = combine_quotas(quota, read_hierarchy_quota(is_version_2 ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu", group));
  }
  free(line);
  fclose(groups);
  return quota;
}
