// Decodes the instructions that touch memory or its addresses.
#include "accesses.h"

#include "decoder.h"

namespace accesses {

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
        if (address.offset < 0 ||
            address.offset + d.types[0].size * mode.count > int(symbol.size)) {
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
    bool to_kernel =
        mode.space == Space::parameter && address.symbol.space != Space::call_parameter;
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
        handler = pick_integer(d, type,
                               {atomic<uint16_t>, atomic<int16_t>, atomic<uint32_t>,
                                atomic<int32_t>, atomic<uint64_t>, atomic<int64_t>});
    }
    uint32_t result = d.operation == "atom" ? d.value() : Special::sink;
    Address address = d.address();
    emit(d, handler, mode, address,
         {{result, d.value(), mode.update == swap_if ? d.value() : 0}, 3});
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
