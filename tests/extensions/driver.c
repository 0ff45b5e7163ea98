// Stands in for NVML and, where a child asks it, for CUDA.
// NODE holds the GPUs by bus, as in "70 80m 90x": m has two MIG instances, and x is another job's.
// CUDA_SEES holds those that CUDA would list. cuInit leaves its process's id in the file STARTED.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct { int sm; char mark; } Gpu;
static Gpu gpus[16];
static int count;

static int read_gpus(const char* variable) {
  char* text = getenv(variable);
  if (!text) return 9;
  for (count = 0; *text; ++count) {
    gpus[count].sm = strtol(text, &text, 10);
    gpus[count].mark = *text;
    text += strcspn(text, " ");
  }
  return 0;
}

// A handle is 100 for each GPU, and 1 for each of its instances.
static Gpu* of(long handle) { return &gpus[handle / 100 - 1]; }

int nvmlInit_v2(void) { return read_gpus("NODE"); }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(int* out) { *out = count; return 0; }
int nvmlDeviceGetHandleByIndex_v2(int index, long* out) {
  *out = 100 * (index + 1);
  return of(*out)->mark == 'x' ? 4 : 0;
}
int nvmlDeviceGetCudaComputeCapability(long handle, int* major, int* minor) {
  *major = of(handle)->sm / 10, *minor = of(handle)->sm % 10;
  return 0;
}
int nvmlDeviceGetName(long handle, char* out, int size) {
  snprintf(out, size, "Model %d", of(handle)->sm);
  return 0;
}
int nvmlDeviceGetUUID(long handle, char* out, int size) {
  snprintf(out, size, "%s-%ld-abcdef", handle % 100 ? "MIG" : "GPU", handle);
  return 0;
}
int nvmlDeviceGetMaxMigDeviceCount(long handle, int* out) { *out = 7; return 0; }
int nvmlDeviceGetMigDeviceHandleByIndex(long handle, int index, long* out) {
  *out = handle + index + 1;
  return of(handle)->mark == 'm' && index < 2 ? 0 : 6;
}

int cuInit(int flags) {
  FILE* file = fopen(getenv("STARTED"), "w");
  fprintf(file, "%d", getpid());
  fclose(file);
  return read_gpus("CUDA_SEES");
}
int cuDeviceGetCount(int* out) { *out = count; return getenv("CUDA_SEES") ? 0 : 3; }
int cuDeviceGet(int* out, int ordinal) { *out = ordinal; return 0; }
int cuDeviceGetName(char* out, int size, int device) {
  return nvmlDeviceGetName(100 * (device + 1), out, size);
}
int cuDeviceGetAttribute(int* out, int which, int device) {
  *out = which == 75 ? gpus[device].sm / 10 : gpus[device].sm % 10;
  return 0;
}
