// Loads, stores and atomics, each checked for bounds, alignment and races.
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

enum Update { add, minimum, maximum, both, either, differing, exchange, swap_if, increment, decrement };

struct Place {
    uint8_t* bytes;
    Space space;
    Shadow* shadow = nullptr;  // none where only one thread can write
    size_t offset = 0;         // within the shadow
    uint64_t horizon = 0;
};

[[noreturn, gnu::cold]] void refuse(CUresult code, const char* problem, const char* action,
                                    size_t size, const std::string& where) {
    throw Fault{code, format("%s: %s of %zu bytes %s", problem, action, size, where.c_str())};
}

[[noreturn, gnu::cold]] void out_of_bounds(const char* action, size_t size, std::string where) {
    refuse(CUDA_ERROR_ILLEGAL_ADDRESS, "out of bounds", action, size, where);
}

Place locate_global(Thread& thread, uint64_t address, size_t size, const char* action) {
    Allocation* found = memory.find(address, size);
    if (!found) out_of_bounds(action, size, memory.describe(address));
    if (found->device != thread.launch->settings.device && found->device != on_host) {
        refuse(CUDA_ERROR_ILLEGAL_ADDRESS, "wrong device", action, size,
               format("in the memory of device %d", found->device));
    }
    return {found->at(address), Space::global, &found->shadow, address - found->base / 16 * 16,
            thread.launch->order.launch_start};
}

Place locate_variable(Thread& thread, Space space, uint32_t address, size_t size,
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
        out_of_bounds(action, size, format("at offset %ld of %s %s, which has %zu bytes", offset,
                                           kind, variable.name.c_str(), extent));
    }
    if (!is_shared) {
        return {reinterpret_cast<uint8_t*>(thread.registers + variable.first_register) + offset, space};
    }
    auto& [bytes, shadow] = launch.shared[index];
    return {&bytes[offset], space, &shadow, static_cast<size_t>(offset + variable.address % 16),
            launch.order.block_start};
}

Place locate(const Instruction* i, Thread& thread, Space space, size_t size, const char* action) {
    uint64_t address = thread.registers[i->operands[base_slot]] + i->extra;
    if (address & (size - 1)) {
        refuse(CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned", action, size, format("at %#lx", address));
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

Accessor accessor(const Thread& thread, const Place& place, Mode mode) {
    const Order& order = thread.launch->order;
    return {order, place.horizon, Stamp::of(order.now, thread.index, mode.flags)};
}

void write(const Thread& thread, const Place& place, Mode mode, const void* values, size_t size) {
    if (!place.shadow) return;
    place.shadow->write(place.offset, size, accessor(thread, place, mode), place.bytes,
                        static_cast<const uint8_t*>(values));
}

template <class T>
const Instruction* load(const Instruction* i, Register* r, Thread& thread) {
    auto mode = as<Mode>(i->operands[mode_slot]);
    size_t size = sizeof(T) * mode.count;
    Place place = locate(i, thread, mode.space, size, "load");
    if (place.shadow) place.shadow->read(place.offset, size, accessor(thread, place, mode));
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
const Instruction* load_whole_parameter(const Instruction* i, Register* r, Thread& thread) {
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
    place.shadow->read(place.offset, sizeof old, accessor(thread, place, mode));
    write(thread, place, mode, &value, sizeof value);
    memcpy(place.bytes, &value, sizeof value);
    r[i->operands[0]] = bits_of(old);
    return i + 1;
}

uint64_t window_of(Space space) {
    return space == Space::shared ? shared_window : space == Space::local ? local_window : 0;
}

Space take_space(Decoder& d) {
    int index = d.choice({"global", "const", "shared", "local", "param", "shared::cta"});
    return index == 5 ? Space::shared : static_cast<Space>(index + 1);
}

// Takes the modifiers that all accesses have. Scopes and cache hints change nothing here.
Mode take_mode(Decoder& d) {
    Mode mode = {take_space(d), 1, Stamp::plain, 0};
    if (int vector = d.choice({"v2", "v4"}); vector >= 0) mode.count = 2 << vector;
    if (d.has("nc")) mode.flags = Stamp::read_only;
    if (d.choice({"volatile", "relaxed", "acquire", "release", "acq_rel"}) >= 0) {
        mode.flags = Stamp::coherent;
    }
    d.choice({"cta", "gpu", "sys"});
    d.choice({"weak", "ca", "cg", "cs", "lu", "cv", "wb", "wt"});
    d.ignore_prefixed("L1::");
    d.ignore_prefixed("L2::");
    if (!d.types[0].kind || d.types[0].size * mode.count > 16) d.unsupported();
    return mode;
}

void emit(Decoder& d, Handler handler, Mode mode, Address address, Registers values) {
    const Symbol& symbol = address.symbol;
    bool is_call_parameter = symbol.space == Space::call_parameter;
    if (is_call_parameter || symbol.space == Space::parameter) {
        if (address.offset < 0 || address.offset + d.types[0].size * mode.count > int(symbol.size)) {
            d.lexer.fail("an access out of bounds of", symbol.name);
        }
    }
    if (is_call_parameter && mode.space == Space::parameter) {
        // Registers are aligned to 8 bytes, so wider vectors go an element at a time.
        for (uint32_t index = 0; index < mode.count; index++) {
            Mode one = {Space::call_parameter, 1, Stamp::plain, 0};
            uint32_t base = d.constant(symbol.place * sizeof(Register));
            d.emit(handler, {values.places[index], 0, 0, 0, base, as<uint32_t>(bits_of(one))},
                   address.offset + index * d.types[0].size);
        }
        return;
    }
    if (symbol.space != Space::generic && symbol.space != mode.space) {
        if (mode.space != Space::generic) d.lexer.fail("the wrong state space for", symbol.name);
        address.base = d.constant(symbol.place + window_of(symbol.space));
    }
    const uint32_t* v = values.places;
    d.emit(handler, {v[0], v[1], v[2], v[3], address.base, as<uint32_t>(bits_of(mode))},
           address.offset);
}

int size_index(Type type) { return __builtin_ctz(type.size); }

void decode_load(Decoder& d) {
    static constexpr Handler handlers[2][4] = {
        {load<uint8_t>, load<uint16_t>, load<uint32_t>, load<uint64_t>},
        {load<int8_t>, load<int16_t>, load<int32_t>, load<uint64_t>}};
    Mode mode = take_mode(d);
    Type type = d.types[0];
    Registers values = d.values();
    Address address = d.address();
    if (values.count != mode.count) d.unsupported();
    const Symbol& symbol = address.symbol;
    if (symbol.space == Space::parameter && mode.space == Space::parameter && symbol.size == 8 &&
        type.size == 8 && mode.count == 1 && address.offset == 0) {
        d.emit(load_whole_parameter, {values.places[0]}, symbol.place);
    } else {
        emit(d, handlers[type.is_signed()][size_index(type)], mode, address, values);
    }
}

void decode_store(Decoder& d) {
    static constexpr Handler handlers[] = {store<uint8_t>, store<uint16_t>, store<uint32_t>,
                                           store<uint64_t>};
    Mode mode = take_mode(d);
    Address address = d.address();
    Registers values = d.values();
    bool to_kernel = mode.space == Space::parameter && address.symbol.space != Space::call_parameter;
    if (values.count != mode.count || mode.space == Space::constant || to_kernel) d.unsupported();
    emit(d, handlers[size_index(d.types[0])], mode, address, values);
}

void decode_atomic(Decoder& d) {
    Mode mode = take_mode(d);
    Type type = d.types[0];
    mode.flags = Stamp::coherent;
    mode.update =
        d.required_choice({"add", "min", "max", "and", "or", "xor", "exch", "cas", "inc", "dec"});
    if (mode.count != 1 || (type.is_float() && mode.update != add)) d.unsupported();
    Handler handler = type.size == 4 ? atomic<float> : atomic<double>;
    if (!type.is_float()) {
        handler = pick_integer(d, type, {atomic<uint16_t>, atomic<int16_t>, atomic<uint32_t>,
                                         atomic<int32_t>, atomic<uint64_t>, atomic<int64_t>});
    }
    uint32_t result = d.operation == "atom" ? d.value() : Special::sink;
    Address address = d.address();
    emit(d, handler, mode, address, {{result, d.value(), mode.update == swap_if ? d.value() : 0}, 3});
}

Register to_generic(Register address, Register window) {
    return window ? window | static_cast<uint32_t>(address) : address;
}

Register from_generic(Register address, Register window) { return address - window; }

void decode_address_conversion(Decoder& d) {
    Handler handler = d.has("to") ? lift<from_generic> : lift<to_generic>;
    Space space = take_space(d);
    if (space == Space::generic || space == Space::parameter) d.unsupported();
    d.emit(handler, {d.value(), d.value(), d.constant(window_of(space))});
}

// A prefetch never faults, whatever its address.
void decode_prefetch(Decoder& d) {
    take_space(d);
    d.ignore_prefixed("L1");
    d.ignore_prefixed("L2");
    d.address();
}

}  // namespace accesses

void add_access_rules(Decoder::Rules& rules) {
    rules["ld"] = rules["ldu"] = accesses::decode_load;
    rules["st"] = accesses::decode_store;
    rules["atom"] = rules["red"] = accesses::decode_atomic;
    rules["cvta"] = accesses::decode_address_conversion;
    rules["prefetch"] = rules["prefetchu"] = accesses::decode_prefetch;
}
