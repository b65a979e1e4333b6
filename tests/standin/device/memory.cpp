#include "memory.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

void poison(uint8_t* bytes, size_t size) {
    const uint32_t pattern = 0x7ff7'a5a5;
    memcpy(bytes, &pattern, std::min(size, sizeof pattern));
    for (size_t done = sizeof pattern; done < size; done *= 2) {
        memcpy(bytes + done, bytes, std::min(done, size - done));
    }
}

Allocation& Memory::allocate(Allocation::Kind kind, int device, size_t size) {
    bool fits = used <= limit && size <= limit - used;
    auto* bytes = fits ? static_cast<uint8_t*>(malloc(size)) : nullptr;
    if (!bytes) throw Fault{CUDA_ERROR_OUT_OF_MEMORY};
    poison(bytes, size);
    used += size;

    // No address is used twice, each has a gap after it, and none is aligned more than promised.
    uint64_t base = next_address + 256;
    next_address += ((size >> 20) + 3) << 20;
    return add({kind, device, base, size, bytes, 0, Shadow(size)});
}

Allocation& Memory::lock_pages(void* existing, size_t size, unsigned flags) {
    void* pages = existing;
    if (!existing) {
        if (size > limit * 4 + (size_t{1} << 32) || posix_memalign(&pages, 512, size)) {
            throw Fault{CUDA_ERROR_OUT_OF_MEMORY};
        }
        poison(static_cast<uint8_t*>(pages), size);
    }
    auto kind = existing ? Allocation::Kind::registered : Allocation::Kind::page_locked;
    auto base = reinterpret_cast<uint64_t>(pages);
    // The shadow is aligned as the address is, which registered memory need not be.
    return add({kind, on_host, base, size, static_cast<uint8_t*>(pages), flags, Shadow(size + 16)});
}

Allocation& Memory::add(Allocation allocation) {
    return allocations.emplace(allocation.base, std::move(allocation)).first->second;
}

void Memory::release(Allocation& allocation) {
    if (allocation.device != on_host) used -= allocation.size;
    if (allocation.kind != Allocation::Kind::registered) free(allocation.bytes);
    std::fill_n(recent, recent_count, nullptr);
    allocations.erase(uint64_t{allocation.base});
}

Allocation* Memory::search(uint64_t address, size_t count) {
    auto next = allocations.upper_bound(address);
    if (next == allocations.begin()) return nullptr;
    Allocation& candidate = std::prev(next)->second;
    return candidate.holds(address, count) ? &candidate : nullptr;
}

std::string Memory::describe(uint64_t address) const {
    const uint64_t near = 1 << 19;
    auto next = allocations.upper_bound(address + near);
    if (next != allocations.begin()) {
        const Allocation& nearest = std::prev(next)->second;
        if (address + near - nearest.base < nearest.size + 2 * near) {
            return format("at offset %ld of an allocation of %zu bytes",
                          static_cast<int64_t>(address - nearest.base), nearest.size);
        }
    }
    return format("at %#lx, which is in no live allocation", address);
}
