// The memory that kernels can reach: device allocations and page-locked host memory.
#pragma once

#include <map>

#include "races.h"

constexpr int max_devices = 16;
constexpr int on_host = -1;

// Fills fresh memory with what is a NaN in both widths, and a huge integer.
void poison(uint8_t* bytes, size_t size);

struct Allocation {
    enum class Kind { device, module_variable, page_locked, registered };

    Kind kind;
    int device;
    uint64_t base;
    size_t size;
    uint8_t* bytes;
    unsigned flags;
    Shadow shadow;

    bool holds(uint64_t address, size_t count) const {
        return address - base < size && count <= size - (address - base);
    }
    uint8_t* at(uint64_t address) const { return bytes + (address - base); }
};

class Memory {
public:
    size_t limit = size_t{8} << 30;  // of all devices together
    size_t used = 0;

    Allocation& allocate(Allocation::Kind kind, int device, size_t size);
    Allocation& lock_pages(void* existing, size_t size, unsigned flags);
    void release(Allocation& allocation);

    // The allocation that holds all these bytes, if any does.
    Allocation* find(uint64_t address, size_t count = 1) {
        Allocation*& guess = recent[(address >> 20 ^ address >> 30) % recent_count];
        if (!guess || !guess->holds(address, count)) guess = search(address, count);
        return guess;
    }

    // Where an address lies, in words.
    std::string describe(uint64_t address) const;

private:
    static constexpr size_t recent_count = 1024;

    Allocation* search(uint64_t address, size_t count);
    Allocation& add(Allocation allocation);

    std::map<uint64_t, Allocation> allocations;
    Allocation* recent[recent_count] = {};
    // Linux maps nothing here, so the host crashes if it follows a device pointer.
    uint64_t next_address = 0x3000'0000'0000;
};

// Never destroyed, since Python frees things after static destructors have run.
inline Memory& memory = *new Memory;
