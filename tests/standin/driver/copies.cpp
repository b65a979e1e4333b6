// Copies and fills. Each returns as early as CUDA allows, and no earlier.
#include "driver.h"

namespace {

enum class Side { host, device, either };

// One end of a copy.
struct End {
    uint64_t address;
    bool is_pageable, is_on_host;

    End(uint64_t address, size_t size, Side side) : address(address) {
        const Allocation* found = memory.find(address);
        is_pageable = !found;
        is_on_host = !found || found->device == on_host;
        if (found ? !found->holds(address, size) : side == Side::device || !address) {
            throw Fault{CUDA_ERROR_INVALID_VALUE,
                        format("out of bounds: copy or fill of %zu bytes ", size) +
                            memory.describe(address)};
        }
        require(side != Side::host || is_on_host);
    }

    // Looked up when the work runs: a graph can outlive the memory that it names.
    uint8_t* bytes(size_t size) const {
        if (is_pageable) return reinterpret_cast<uint8_t*>(address);
        if (const Allocation* found = memory.find(address, size)) return found->at(address);
        throw Fault{CUDA_ERROR_ILLEGAL_ADDRESS, "copy or fill of memory that has been freed"};
    }
};

uint64_t address_of(const void* pointer) { return reinterpret_cast<uint64_t>(pointer); }

// Without a stream, it is one of the calls that are synchronous in name.
CUresult copy(uint64_t to_address, Side to_side, uint64_t from_address, Side from_side, size_t size,
              const CUstream* handle = nullptr) {
    return enter([&] {
        working_context();
        auto stream = find_stream(handle ? *handle : CU_STREAM_LEGACY);
        if (!size) return;
        End to(to_address, size, to_side), from(from_address, size, from_side);
        Counts& counts = driver.counts;
        (to.is_on_host     ? counts.copies_to_host
         : from.is_on_host ? counts.copies_to_device
                           : counts.copies_on_device)++;

        // Pageable memory is staged at once, and may reach the device after the call returns.
        if (from.is_pageable && !to.is_on_host && !stream->capture) {
            if (!handle) synchronise(*stream);
            std::vector<uint8_t> staged(from.bytes(size), from.bytes(size) + size);
            return submit(*stream, [to, staged = std::move(staged)](int64_t&) {
                memcpy(to.bytes(staged.size()), staged.data(), staged.size());
                return true;
            });
        }
        submit(*stream, [=](int64_t&) {
            memmove(to.bytes(size), from.bytes(size), size);
            return true;
        });
        bool waits = handle ? to.is_pageable || from.is_pageable : to.is_on_host || from.is_on_host;
        if (waits && !stream->capture) synchronise(*stream);
    });
}

template <class T>
CUresult fill(CUdeviceptr address, T value, size_t count, CUstream handle = CU_STREAM_LEGACY) {
    return enter([&] {
        working_context();
        auto stream = find_stream(handle);
        if (!count) return;
        require(address % sizeof(T) == 0);
        End to(address, count * sizeof(T), Side::device);
        driver.counts.memsets++;
        submit(*stream, [=](int64_t&) {
            std::fill_n(reinterpret_cast<T*>(to.bytes(count * sizeof(T))), count, value);
            return true;
        });
    });
}

}  // namespace

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t size) {
    return copy(to, Side::either, from, Side::either, size);
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    return copy(to, Side::either, from, Side::either, size, &stream);
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t size) {
    return copy(to, Side::device, address_of(from), Side::host, size);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream stream) {
    return copy(to, Side::device, address_of(from), Side::host, size, &stream);
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t size) {
    return copy(address_of(to), Side::host, from, Side::device, size);
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size, CUstream stream) {
    return copy(address_of(to), Side::host, from, Side::device, size, &stream);
}

CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, size_t size) {
    return copy(to, Side::device, from, Side::device, size);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    return copy(to, Side::device, from, Side::device, size, &stream);
}

CUresult cuMemcpyPeer(CUdeviceptr to, CUcontext, CUdeviceptr from, CUcontext, size_t size) {
    return cuMemcpyDtoD(to, from, size);
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext, CUdeviceptr from, CUcontext, size_t size,
                           CUstream stream) {
    return cuMemcpyDtoDAsync(to, from, size, stream);
}

CUresult cuMemsetD8(CUdeviceptr to, uint8_t value, size_t count) { return fill(to, value, count); }
CUresult cuMemsetD16(CUdeviceptr to, uint16_t value, size_t count) {
    return fill(to, value, count);
}
CUresult cuMemsetD32(CUdeviceptr to, uint32_t value, size_t count) {
    return fill(to, value, count);
}

CUresult cuMemsetD8Async(CUdeviceptr to, uint8_t value, size_t count, CUstream stream) {
    return fill(to, value, count, stream);
}

CUresult cuMemsetD16Async(CUdeviceptr to, uint16_t value, size_t count, CUstream stream) {
    return fill(to, value, count, stream);
}

CUresult cuMemsetD32Async(CUdeviceptr to, uint32_t value, size_t count, CUstream stream) {
    return fill(to, value, count, stream);
}
