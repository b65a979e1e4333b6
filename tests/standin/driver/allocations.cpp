// Allocating, freeing and asking about memory.
#include "driver.h"

namespace {

using Kind = Allocation::Kind;

Allocation& find_start(uint64_t address, Kind kind) {
    Allocation* found = memory.find(address);
    require(found && found->base == address && found->kind == kind);
    return *found;
}

Allocation& find_page_locked(void* pointer) {
    Allocation* found = memory.find(reinterpret_cast<uint64_t>(pointer));
    require(found && found->device == on_host);
    return *found;
}

// Freeing waits for the device, as it does on a card.
CUresult free_allocation(uint64_t address, Kind kind) {
    return enter([&] {
        CUctx_st& context = current_context();
        refuse_during_capture();
        if (!address) return;
        int device = find_start(address, kind).device;
        drain(device == on_host ? context : driver.contexts[device]);
        memory.release(find_start(address, kind));
    });
}

// Memory that CUDA does not know has attributes of zero.
void write_attribute(void* answer, CUpointer_attribute attribute, CUdeviceptr address) {
    const Allocation* found = memory.find(address);
    bool is_host = found && found->device == on_host;
    int device = found && !is_host ? found->device : 0;
    auto give = [&](auto value) { *static_cast<decltype(value)*>(answer) = found ? value : 0; };
    switch (attribute) {
        case CU_POINTER_ATTRIBUTE_CONTEXT: return give(&driver.contexts[device]);
        case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
            return give(unsigned{is_host ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE});
        case CU_POINTER_ATTRIBUTE_DEVICE_POINTER: return give(address);
        case CU_POINTER_ATTRIBUTE_HOST_POINTER: return give(is_host ? address : 0);
        case CU_POINTER_ATTRIBUTE_IS_MANAGED: return give(0u);
        case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: return give(device);
        case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: return give(found ? found->base : 0);
        case CU_POINTER_ATTRIBUTE_RANGE_SIZE: return give(found ? found->size : 0);
        default: throw Fault{CUDA_ERROR_NOT_SUPPORTED};
    }
}

}  // namespace

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
    return enter([&] {
        int device = working_context().device;
        refuse_during_capture();
        require(size);
        *address = memory.allocate(Kind::device, device, size).base;
        driver.counts.allocations++;
    });
}

CUresult cuMemFree(CUdeviceptr address) { return free_allocation(address, Kind::device); }

CUresult cuMemGetInfo(size_t* free, size_t* total) {
    return enter([&] {
        working_context();
        *free = memory.limit - std::min(memory.limit, memory.used);
        *total = memory.limit;
    });
}

CUresult cuMemHostAlloc(void** pointer, size_t size, unsigned flags) {
    return enter([&] {
        working_context();
        refuse_during_capture();
        *pointer = size ? memory.lock_pages(nullptr, size, flags).bytes : nullptr;
    });
}

CUresult cuMemAllocHost(void** pointer, size_t size) { return cuMemHostAlloc(pointer, size, 0); }

CUresult cuMemFreeHost(void* pointer) {
    return free_allocation(reinterpret_cast<uint64_t>(pointer), Kind::page_locked);
}

CUresult cuMemHostRegister(void* pointer, size_t size, unsigned flags) {
    return enter([&] {
        working_context();
        refuse_during_capture();
        require(pointer && size);
        auto address = reinterpret_cast<uint64_t>(pointer);
        require(!memory.find(address) && !memory.find(address + size - 1),
                CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
        memory.lock_pages(pointer, size, flags);
    });
}

CUresult cuMemHostUnregister(void* pointer) {
    return free_allocation(reinterpret_cast<uint64_t>(pointer), Kind::registered);
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* pointer, unsigned flags) {
    return enter([&] {
        working_context();
        require(flags == 0);
        find_page_locked(pointer);
        *address = reinterpret_cast<CUdeviceptr>(pointer);
    });
}

CUresult cuMemHostGetFlags(unsigned* flags, void* pointer) {
    return enter([&] { *flags = find_page_locked(pointer).flags; });
}

CUresult cuMemGetAddressRange(CUdeviceptr* base, size_t* size, CUdeviceptr address) {
    return enter([&] {
        working_context();
        const Allocation* found = memory.find(address);
        require(found, CUDA_ERROR_NOT_FOUND);
        if (base) *base = found->base;
        if (size) *size = found->size;
    });
}

CUresult cuPointerGetAttribute(void* answer, CUpointer_attribute attribute, CUdeviceptr address) {
    return enter([&] {
        require(memory.find(address));
        write_attribute(answer, attribute, address);
    });
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** answers,
                                CUdeviceptr address) {
    return enter([&] {
        for (unsigned index = 0; index < count; index++) {
            write_attribute(answers[index], attributes[index], address);
        }
    });
}
