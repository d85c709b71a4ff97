/* A stand-in for libcuda.so.1: an H100 that reports each launch and runs nothing. */
#include <cuda.h>

void (*report_launch)(unsigned programs, unsigned threads, unsigned shared, void **arguments);

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction f, void **arguments, void **e) {
    unsigned programs = config->gridDimX * config->gridDimY * config->gridDimZ;
    report_launch(programs, config->blockDimX, config->sharedMemBytes, arguments);
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute asked, CUdeviceptr pointer) {
    if (asked == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) *(CUdeviceptr *)value = pointer;
    if (asked == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) *(unsigned *)value = CU_MEMORYTYPE_DEVICE;
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(
    unsigned count, CUpointer_attribute *asked, void **values, CUdeviceptr pointer
) {
    for (unsigned i = 0; i < count; i++) cuPointerGetAttribute(values[i], asked[i], pointer);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute asked, CUdevice device) {
    *value = 227 * 1024; /* its shared memory: no other answer matters */
    return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute asked, CUfunction function) {
    *value = 0;
    if (asked == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) *value = 1024;
    if (asked == CU_FUNC_ATTRIBUTE_NUM_REGS) *value = 128;
    return CUDA_SUCCESS;
}

#define GIVES(handle, value) { *handle = (__typeof__(*handle))value; return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int number) GIVES(device, number)
CUresult cuCtxGetCurrent(CUcontext *context) GIVES(context, 1)
CUresult cuModuleLoadData(CUmodule *module, const void *image) GIVES(module, 1)
CUresult cuModuleGetFunction(CUfunction *function, CUmodule m, const char *n) GIVES(function, 1)

/* These only have to succeed. The label gets around their declarations in the header. */
#define SUCCEEDS(name) int stand_in_##name(void) __asm__(#name); \
    int stand_in_##name(void) { return CUDA_SUCCESS; }
SUCCEEDS(cuCtxGetDevice)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuDriverGetVersion)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuGetErrorString)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuStreamIsCapturing)
