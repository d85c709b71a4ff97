/* A stand-in for libamdhip64.so: a gfx942 that reports each launch and runs nothing. */
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#include <string.h>

void (*report_launch)(unsigned programs, unsigned threads, unsigned shared, void **arguments);

static hipError_t launch(
    hipFunction_t function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
    unsigned block_y, unsigned block_z, unsigned shared, hipStream_t stream, void **arguments,
    void **extra
) {
    report_launch(grid_x * grid_y * grid_z, block_x, shared, arguments);
    return hipSuccess;
}

static hipError_t describe_device(hipDeviceProp_t *properties, int device) {
    *properties = (hipDeviceProp_t){
        .gcnArchName = "gfx942", .sharedMemPerBlock = 64 * 1024, .warpSize = 64
    };
    return hipSuccess;
}

static hipError_t describe_function(int *value, hipFunction_attribute asked, hipFunction_t f) {
    *value = asked == HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 128;
    return hipSuccess;
}

static hipError_t describe_pointer(void **value, hipPointer_attribute asked, void *pointer) {
    *value = pointer;
    return hipSuccess;
}

static hipError_t give_handle(void **handle) {
    *handle = (void *)1;
    return hipSuccess;
}

static hipError_t succeed(void) { return hipSuccess; }

hipError_t hipDriverGetVersion(int *version) {
    *version = 70000000;
    return hipSuccess;
}

/* Triton finds every other function through this one. */
hipError_t hipGetProcAddress(
    const char *name, void **function, int version, uint64_t flags,
    hipDriverProcAddressQueryResult *status
) {
    *function = succeed;
    if (!strcmp(name, "hipModuleLaunchKernel")) *function = launch;
    if (strstr(name, "hipGetDeviceProperties")) *function = describe_device;
    if (strstr(name, "hipFuncGetAttribute")) *function = describe_function;
    if (strstr(name, "hipPointerGetAttribute")) *function = describe_pointer;
    if (strstr(name, "hipModuleLoadData") || strstr(name, "hipModuleGetFunction"))
        *function = give_handle;
    return hipSuccess;
}
