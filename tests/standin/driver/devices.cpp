// Initialisation, devices and contexts.
#include <pthread.h>

#include <cstdlib>

#include "driver.h"

namespace {

thread_local std::vector<CUcontext> context_stack;

const char* setting(const char* name, const char* otherwise) {
    const char* value = getenv(name);
    return value ? value : otherwise;
}

// As in CUDA, the list of visible devices ends at the first entry that names none.
int count_devices() {
    int present = std::min(atoi(setting("STANDIN_DEVICES", "2")), max_devices), count = 0;
    const char* list = getenv("CUDA_VISIBLE_DEVICES");
    if (!list) return present;
    for (char* end; count < present; list = end + (*end == ','), count++) {
        long index = strtol(list, &end, 10);
        if (end == list || index < 0 || index >= present) break;
    }
    return count;
}

CUctx_st& primary_context(CUdevice device) {
    require(device >= 0 && device < driver.device_count, CUDA_ERROR_INVALID_DEVICE);
    return driver.contexts[device];
}

void check_context(CUcontext context) {
    require(context >= driver.contexts && context < driver.contexts + driver.device_count,
            CUDA_ERROR_INVALID_CONTEXT);
}

template <class T, class Value>
CUresult answer_for_device(CUdevice device, T* answer, Value value) {
    return enter([&] {
        primary_context(device);
        require(answer);
        *answer = value;
    });
}

}  // namespace

CUctx_st& current_context() {
    require(!context_stack.empty(), CUDA_ERROR_INVALID_CONTEXT);
    require(context_stack.back()->retained, CUDA_ERROR_CONTEXT_IS_DESTROYED);
    return *context_stack.back();
}

CUctx_st& working_context() {
    CUctx_st& context = current_context();
    require(!driver.failure, driver.failure);
    return context;
}

// Those of an H100, or of a smaller card where the capability is lower. The rest are zero.
int device_attribute(CUdevice_attribute attribute) {
    int shared_size = (driver.capability >= 90 ? 227 : driver.capability >= 80 ? 99 : 64) << 10;
    switch (attribute) {
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return driver.capability / 10;
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return driver.capability % 10;
        case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return 132;
        case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
        case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
        case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
        case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: return 1024;
        case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: return 64;
        case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X:
        case CU_DEVICE_ATTRIBUTE_MAX_PITCH: return INT32_MAX;
        case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
        case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return 65535;
        case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return 2048;
        case CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR: return 32;
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return 48 << 10;
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return shared_size;
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return shared_size + 1024;
        case CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY:
        case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
        case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: return 65536;
        case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return 50 << 20;
        case CU_DEVICE_ATTRIBUTE_CLOCK_RATE: return 1'980'000;
        case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return 2'619'000;
        case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return 5120;
        case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY:
        case CU_DEVICE_ATTRIBUTE_CONCURRENT_KERNELS:
        case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING: return 1;
        default: return 0;
    }
}

CUresult cuInit(unsigned flags) {
    if (driver.is_forked) return CUDA_ERROR_NOT_INITIALIZED;
    if (flags) return CUDA_ERROR_INVALID_VALUE;
    std::lock_guard<std::mutex> guard(driver.lock);
    if (driver.is_initialised) return CUDA_SUCCESS;
    driver.device_count = count_devices();
    if (driver.device_count <= 0) return CUDA_ERROR_NO_DEVICE;

    int major = 9, minor = 0;
    sscanf(setting("STANDIN_CAPABILITY", "9.0"), "%d.%d", &major, &minor);
    driver.capability = major * 10 + minor;
    driver.runs_backwards |= atoi(setting("STANDIN_BACKWARDS", "0"));
    for (int device = 0; device < driver.device_count; device++) {
        CUctx_st& context = driver.contexts[device];
        context.device = device;
        context.legacy_stream = new_stream(context, CU_STREAM_DEFAULT);
    }
    pthread_atfork(nullptr, nullptr, [] { driver.is_forked = true; });
    driver.is_initialised = true;
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
    *version = CUDA_VERSION;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) { return answer_for_device(0, count, driver.device_count); }

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
    return answer_for_device(ordinal, device, ordinal);
}

CUresult cuDeviceTotalMem(size_t* size, CUdevice device) {
    return answer_for_device(device, size, memory.limit);
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
    return answer_for_device(device, value, device_attribute(attribute));
}

CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice) {
    return answer_for_device(device, can, 0);
}

CUresult cuDeviceComputeCapability(int* major, int* minor, CUdevice device) {
    answer_for_device(device, major, driver.capability / 10);
    return answer_for_device(device, minor, driver.capability % 10);
}

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
    return enter([&] { snprintf(name, size, "Stand-in GPU %d", primary_context(device).device); });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    return enter([&] {
        *context = &primary_context(device);
        (*context)->retained++;
    });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    return enter([&] {
        CUctx_st& context = primary_context(device);
        require(context.retained, CUDA_ERROR_INVALID_CONTEXT);
        context.retained--;
    });
}

CUresult cuCtxPushCurrent(CUcontext context) {
    return enter([&] {
        check_context(context);
        context_stack.push_back(context);
    });
}

CUresult cuCtxPopCurrent(CUcontext* context) {
    return enter([&] {
        require(!context_stack.empty(), CUDA_ERROR_INVALID_CONTEXT);
        if (context) *context = context_stack.back();
        context_stack.pop_back();
    });
}

// PyCUDA lets go of a context in this way, even of a primary one.
CUresult cuCtxDetach(CUcontext context) {
    return enter([&] {
        require(&current_context() == context, CUDA_ERROR_INVALID_CONTEXT);
        context->retained--;
        context_stack.pop_back();
    });
}

CUresult cuCtxSetCurrent(CUcontext context) {
    return enter([&] {
        if (context) check_context(context);
        if (!context_stack.empty()) context_stack.pop_back();
        if (context) context_stack.push_back(context);
    });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
    return enter([&] { *context = context_stack.empty() ? nullptr : context_stack.back(); });
}

CUresult cuCtxGetDevice(CUdevice* device) {
    return enter([&] { *device = current_context().device; });
}
