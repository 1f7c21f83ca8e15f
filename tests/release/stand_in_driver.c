/* A CUDA driver with one H100 that runs nothing, and writes each launch to the file that
 * STAND_IN_LOG names. test_platforms.py adds the driver's other functions, which just succeed. */
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>

#ifdef _WIN32
#define EXPORT __declspec(dllexport) int
#else
#define EXPORT int
#endif

#define ANSWER(place, value) (*(place) = (value), 0)

enum { kInvalidImage = 200, kInvalidContext = 201 };

static int primary_context;
static void* current_context;

EXPORT cuDriverGetVersion(int* version) { return ANSWER(version, atoi(getenv("STAND_IN_CUDA"))); }
EXPORT cuDeviceGetCount(int* count) { return ANSWER(count, 1); }
EXPORT cuDeviceGet(int* device, int ordinal) { return ANSWER(device, ordinal); }
EXPORT cuDeviceTotalMem_v2(size_t* bytes, int device) { return ANSWER(bytes, (size_t)80 << 30); }
EXPORT cuDevicePrimaryCtxRetain(void** out, int device) { return ANSWER(out, &primary_context); }
EXPORT cuCtxGetCurrent(void** context) { return ANSWER(context, current_context); }
EXPORT cuCtxSetCurrent(void* context) { return ANSWER(&current_context, context); }

EXPORT cuDeviceGetName(char* name, int length, int device) {
  return snprintf(name, length, "Stand-in") < 0;
}

EXPORT cuDeviceGetAttribute(int* value, int attribute, int device) {
  static const int kValues[256] = {[16] = 132,       [38] = 50 << 20,  [39] = 2048, [75] = 9,
                                   [81] = 228 << 10, [97] = 227 << 10, [106] = 32,  [111] = 1024};
  return ANSWER(value, kValues[attribute]);
}

EXPORT cuModuleLoadData(const void** module, const unsigned* image) {
  const unsigned fatbin_magic = 0xBA55ED50;
  return *image == fatbin_magic ? ANSWER(module, image) : kInvalidImage;
}

EXPORT cuModuleGetFunction(const char** function, void* module, const char* name) {
  return ANSWER(function, name);
}

typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
} LaunchConfigStart;

EXPORT cuLaunchKernelEx(const LaunchConfigStart* config, const char* function, void** parameters,
                        void** extra) {
  FILE* log = fopen(getenv("STAND_IN_LOG"), "a");
  fprintf(log, "%s %u %u %zu\n", function, config->grid[0], config->block[0],
          (size_t)config->stream);
  fclose(log);
  return current_context == &primary_context ? 0 : kInvalidContext;
}
