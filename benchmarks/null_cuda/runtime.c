// The runtime's, cuBLAS's and cuFFT's calls. Device memory is host memory, hardly any of which is ever touched.
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "counts.h"

struct counts null_counts;
static __thread int current, may_wait;
static long handles = 0x1000;
static cudaStream_t capturing;

static void *new_handle(void) { return (void *)__atomic_add_fetch(&handles, 16, __ATOMIC_RELAXED); }

static int touch(void) {
    __atomic_or_fetch(&null_counts.devices, 1 << current, __ATOMIC_RELAXED);
    return 0;
}

static int allocate(void **pointer, size_t size) {
    *pointer = mmap(0, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return touch();
}

static int wait_for_device(void) {
    if (!may_wait) null_counts.waits++;
    return 0;
}

void null_let_thread_wait(void) { may_wait = 1; }

int null_launch(void) {
    null_counts.launches++;
    return touch();
}

// The card

int null_attribute(int which) {
    switch (which) {
    case cudaDevAttrMaxThreadsPerBlock: case cudaDevAttrMaxBlockDimX: case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxGridDimX: return 2147483647;
    case cudaDevAttrMaxGridDimY: case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 49152;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxRegistersPerBlock: case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrClockRate: case cudaDevAttrMemoryClockRate: return 1980000;
    case cudaDevAttrMultiProcessorCount: return 132;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrComputeCapabilityMajor: return 9;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return 233472;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return 232448;
    default: return 0;
    }
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *card, int device) {
    *card = (struct cudaDeviceProp){
        .name = "NVIDIA H100 80GB HBM3", .major = 9, .totalGlobalMem = 80ul << 30,
        .multiProcessorCount = 132, .warpSize = 32, .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048,
        .maxBlocksPerMultiProcessor = 32, .sharedMemPerBlock = 49152, .sharedMemPerBlockOptin = 232448,
        .sharedMemPerMultiprocessor = 233472, .regsPerBlock = 65536, .regsPerMultiprocessor = 65536,
        .l2CacheSize = 50 << 20, .memoryBusWidth = 5120, .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {2147483647, 65535, 65535}, .unifiedAddressing = 1,
    };
    int identity[] = {getpid(), device};  // each process is a node of its own
    memcpy(&card->uuid, identity, sizeof identity);
    return 0;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int device) {
    *value = null_attribute(which);
    return 0;
}

cudaError_t cudaGetDeviceCount(int *count) { *count = atoi(getenv("NULL_CUDA_DEVICES")); return 0; }
cudaError_t cudaGetDevice(int *device) { *device = current; return 0; }
cudaError_t cudaSetDevice(int device) { current = device; return 0; }
cudaError_t cudaDriverGetVersion(int *version) { *version = 13000; return 0; }
cudaError_t cudaRuntimeGetVersion(int *version) { *version = 13000; return 0; }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *result) {
    *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
    if (result) *result = !*function;
    return 0;
}

// Memory. Small copies are real, because DDP sends its bucket layout through the device.

enum { SMALL = 1 << 16 };

cudaError_t cudaMalloc(void **pointer, size_t size) { return allocate(pointer, size); }
cudaError_t cudaHostAlloc(void **pointer, size_t size, unsigned flags) { return allocate(pointer, size); }
cudaError_t cudaMemGetInfo(size_t *free, size_t *total) { *free = 78ul << 30; *total = 80ul << 30; return 0; }

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
    if (size < SMALL) memmove(to, from, size);
    return touch();
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t stream) {
    if (size < SMALL) memset(to, value, size);
    return touch();
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer) {
    memset(attributes, 0, sizeof *attributes);
    return 0;
}

// Streams, events and graphs

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return wait_for_device(); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return wait_for_device(); }
cudaError_t cudaDeviceSynchronize(void) { return wait_for_device(); }
cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end) { *ms = 1; return 0; }
cudaError_t cudaEventCreate(cudaEvent_t *event) { *event = new_handle(); return 0; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) { return cudaEventCreate(event); }
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *most) { *least = 0; *most = -5; return 0; }
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) { *count = 1; return 0; }
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) { return null_launch(); }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
    *stream = new_handle();
    return 0;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    capturing = stream;
    null_counts.captures++;
    return 0;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    capturing = 0;
    *graph = new_handle();
    return 0;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *instance, cudaGraph_t graph, unsigned long long flags) {
    *instance = new_handle();
    return 0;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    *status = capturing && stream == capturing;
    return 0;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **nodes,
                                     const cudaGraphEdgeData **edges, size_t *count) {
    if (id) *id = null_counts.captures;
    if (graph) *graph = (cudaGraph_t)16;
    if (count) *count = 0;
    return cudaStreamIsCapturing(stream, status);
}

// Kernels

cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared,
                             cudaStream_t stream) {
    return null_launch();
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *kernel, void **arguments) {
    return null_launch();
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel) {
    *attributes = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = 1024, .ptxVersion = 90, .binaryVersion = 90, .numRegs = 32};
    return 0;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *kernel, int size, size_t shared) {
    *blocks = 2;
    return 0;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *kernel, int size,
                                                                   size_t shared, unsigned flags) {
    return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, kernel, size, shared);
}

int __cudaGetKernel(void **kernel, void *function) { *kernel = function; return 0; }
int cublasCreate_v2(void **handle) { return allocate(handle, 4096); }
int cublasLtCreate(void **handle) { return allocate(handle, 4096); }

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *product, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *results, int *found) {
    memset(results, 0, 96);
    *found = 1;
    return 0;
}

int cufftXtMakePlanMany(int plan, int rank, void *sizes, void *in, long in_stride, long in_distance, int in_type,
                        void *out, long out_stride, long out_distance, int out_type, long batch, size_t *work) {
    *work = 0;
    return 0;
}

#define LAUNCHES(name) int name() { return null_launch(); }
LAUNCHES(__cudaLaunchKernel)
LAUNCHES(cublasLtMatmul)
LAUNCHES(cublasGemmEx)
LAUNCHES(cublasGemmStridedBatchedEx)
LAUNCHES(cublasSgemm_v2)
LAUNCHES(cublasSgemmEx)
LAUNCHES(cublasSgemmStridedBatched)
