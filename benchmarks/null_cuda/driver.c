// The driver's calls, which Triton makes. Arguments that are not needed are left out.
#include "counts.h"

#define HANDLE(name) int name(void **handle) { *handle = (void *)16; return 0; }
HANDLE(cuCtxGetCurrent)
HANDLE(cuModuleLoad)
HANDLE(cuModuleLoadData)
HANDLE(cuModuleGetFunction)

int cudaGetDevice(int *device);
int cuCtxGetDevice(int *device) { return cudaGetDevice(device); }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { *flags = 0; *active = 1; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
int cuDeviceGetAttribute(int *value, int which) { *value = null_attribute(which); return 0; }
int cuPointerGetAttribute(void **value, int which, void *pointer) { *value = pointer; return 0; }
int cuGetExportTable(void) { return 1; }  // NVRTC would call into the table
int cuLaunchKernel(void) { return null_launch(); }
int cuLaunchKernelEx(void) { return null_launch(); }

int cuFuncGetAttribute(int *value, int which) {
    enum { MOST_THREADS = 0, REGISTERS = 4 };
    *value = which == MOST_THREADS ? 1024 : which == REGISTERS ? 32 : 0;
    return 0;
}
