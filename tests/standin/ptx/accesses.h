// Loads, stores and atomics, each checked for bounds, alignment and races.
#pragma once

#include "decoder.h"
#include "floats.h"

namespace accesses {

// An instruction has its values first, then these.
enum Slot { base_slot = 4, mode_slot = 5 };

// What an access is, besides its type.
struct Mode {
    Space space : 8;
    uint32_t count : 8;  // of elements
    uint32_t flags : 8;  // of its stamp
    uint32_t update : 8;
};

enum Update {
    add,
    minimum,
    maximum,
    both,
    either,
    differing,
    exchange,
    swap_if,
    increment,
    decrement
};

struct Place {
    uint8_t* bytes;
    Space space;
    Shadow* shadow = nullptr;  // none where only one thread can write
    size_t offset = 0;         // within the shadow
    uint64_t horizon = 0;
};

[[noreturn, gnu::cold]] inline void refuse(CUresult code, const char* problem, const char* action,
                                           size_t size, const std::string& where) {
    throw Fault{code, format("%s: %s of %zu bytes %s", problem, action, size, where.c_str())};
}

[[noreturn, gnu::cold]] inline void out_of_bounds(const char* action, size_t size,
                                                  std::string where) {
    refuse(CUDA_ERROR_ILLEGAL_ADDRESS, "out of bounds", action, size, where);
}

inline Place locate_global(Thread& thread, uint64_t address, size_t size, const char* action) {
    Allocation* found = memory.find(address, size);
    if (!found) out_of_bounds(action, size, memory.describe(address));
    if (found->device != thread.launch->settings.device && found->device != on_host) {
        refuse(CUDA_ERROR_ILLEGAL_ADDRESS, "wrong device", action, size,
               format("in the memory of device %d", found->device));
    }
    return {found->at(address), Space::global, &found->shadow, address - found->base / 16 * 16,
            thread.launch->order.launch_start};
}

inline Place locate_variable(Thread& thread, Space space, uint32_t address, size_t size,
                             const char* action) {
    Launch& launch = *thread.launch;
    bool is_shared = space == Space::shared;
    const char* kind = is_shared ? "shared" : "local";
    const std::vector<Variable>& variables = is_shared ? launch.kernel.shared : launch.kernel.local;
    // The nearest variable, so that a small negative index is blamed on the right one.
    size_t index = ((address + (1 << 18)) >> Variable::address_bits) - size_t{1};
    if (index >= variables.size()) out_of_bounds(action, size, format("at %s %#x", kind, address));

    const Variable& variable = variables[index];
    int64_t offset = int64_t{address} - variable.address;
    size_t extent = is_shared ? launch.shared[index].bytes.size() : variable.size;
    if (offset < 0 || offset + size > extent) {
        out_of_bounds(action, size,
                      format("at offset %ld of %s %s, which has %zu bytes", offset, kind,
                             variable.name.c_str(), extent));
    }
    if (!is_shared) {
        return {reinterpret_cast<uint8_t*>(thread.registers + variable.first_register) + offset,
                space};
    }
    auto& [bytes, shadow] = launch.shared[index];
    return {&bytes[offset], space, &shadow, static_cast<size_t>(offset + variable.address % 16),
            launch.order.block_start};
}

inline Place locate(const Instruction* i, Thread& thread, Space space, size_t size,
                    const char* action) {
    uint64_t address = thread.registers[i->operands[base_slot]] + i->extra;
    if (address & (size - 1)) {
        refuse(CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned", action, size,
               format("at %#lx", address));
    }
    if (space == Space::generic) {
        uint64_t window = address >> 32 << 32;
        if (window == shared_window) space = Space::shared;
        if (window == local_window) space = Space::local;
    }
    if (space == Space::shared || space == Space::local) {
        return locate_variable(thread, space, address, size, action);
    }
    if (space == Space::call_parameter) {
        return {reinterpret_cast<uint8_t*>(thread.registers) + address, space};
    }
    if (space != Space::parameter) return locate_global(thread, address, size, action);

    const std::vector<uint8_t>& parameters = thread.launch->settings.parameters;
    if (address >= parameters.size() || size > parameters.size() - address) {
        out_of_bounds(action, size, format("at offset %ld of the parameters", address));
    }
    return {const_cast<uint8_t*>(&parameters[address]), space};
}

inline Accessor accessor(const Thread& thread, const Place& place, Mode mode) {
    const Order& order = thread.launch->order;
    return {order, place.horizon, Stamp::of(order.now, thread.index, mode.flags)};
}

inline void read(const Thread& thread, const Place& place, Mode mode, size_t size) {
    if (!place.shadow) return;
    if (thread.is_early && place.space == Space::global &&
        place.shadow->was_written(place.offset, size, thread.launch->settings.overlaps_since)) {
        throw Fault{CUDA_ERROR_LAUNCH_FAILED,
                    "race: reads what an earlier kernel wrote, before griddepcontrol.wait"};
    }
    place.shadow->read(place.offset, size, accessor(thread, place, mode));
}

inline void write(const Thread& thread, const Place& place, Mode mode, const void* values,
                  size_t size) {
    if (!place.shadow) return;
    if (thread.is_early && place.space == Space::global) {
        throw Fault{CUDA_ERROR_LAUNCH_FAILED, "race: writes before griddepcontrol.wait"};
    }
    place.shadow->write(place.offset, size, accessor(thread, place, mode), place.bytes,
                        static_cast<const uint8_t*>(values));
}

template <class T>
const Instruction* load(const Instruction* i, Register* r, Thread& thread) {
    auto mode = as<Mode>(i->operands[mode_slot]);
    size_t size = sizeof(T) * mode.count;
    Place place = locate(i, thread, mode.space, size, "load");
    read(thread, place, mode, size);
    for (uint32_t index = 0; index < mode.count; index++) {
        T value;
        memcpy(&value, place.bytes + index * sizeof(T), sizeof(T));
        r[i->operands[index]] = bits_of(value);
    }
    return i + 1;
}

template <class T>
const Instruction* store(const Instruction* i, Register* r, Thread& thread) {
    auto mode = as<Mode>(i->operands[mode_slot]);
    size_t size = sizeof(T) * mode.count;
    Place place = locate(i, thread, mode.space, size, "store");
    T values[4];
    for (uint32_t index = 0; index < mode.count; index++) values[index] = r[i->operands[index]];
    write(thread, place, mode, values, size);
    for (uint32_t index = 0; index < mode.count; index++) {
        memcpy(place.bytes + index * sizeof(T), &values[index], sizeof(T));
    }
    return i + 1;
}

// The usual way to read a parameter, already checked when it was decoded.
inline const Instruction* load_whole_parameter(const Instruction* i, Register* r, Thread& thread) {
    memcpy(&r[i->operands[0]], &thread.launch->settings.parameters[i->extra], sizeof(Register));
    return i + 1;
}

template <class T>
T updated(Update update, T old, T a, T b, Space space) {
    if constexpr (std::is_floating_point_v<T>) {
        if (sizeof(T) == 8 || space == Space::shared) return canonical(old + a);
        return canonical(flush_subnormal(flush_subnormal(old) + flush_subnormal(a)));
    } else {
        switch (update) {
            case add: return bits_of(old) + bits_of(a);
            case minimum: return std::min(old, a);
            case maximum: return std::max(old, a);
            case both: return old & a;
            case either: return old | a;
            case differing: return old ^ a;
            case exchange: return a;
            case swap_if: return old == a ? b : old;
            case increment: return old >= a ? 0 : old + 1;
            default: return old == 0 || old > a ? a : old - 1;
        }
    }
}

template <class T>
const Instruction* atomic(const Instruction* i, Register* r, Thread& thread) {
    auto mode = as<Mode>(i->operands[mode_slot]);
    Place place = locate(i, thread, mode.space, sizeof(T), "atomic");
    if (!place.shadow) throw Fault{CUDA_ERROR_INVALID_ADDRESS_SPACE, "atomic on local memory"};
    T old;
    memcpy(&old, place.bytes, sizeof old);
    T value = updated(static_cast<Update>(mode.update), old, as<T>(r[i->operands[1]]),
                      as<T>(r[i->operands[2]]), place.space);
    read(thread, place, mode, sizeof old);
    write(thread, place, mode, &value, sizeof value);
    memcpy(place.bytes, &value, sizeof value);
    r[i->operands[0]] = bits_of(old);
    return i + 1;
}

}  // namespace accesses
