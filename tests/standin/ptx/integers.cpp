// Integer arithmetic. What only has low bits is done in 64 bits, whatever the width.
#include <limits>

#include "decoder.h"

namespace integers {

template <class T>
using Wide = std::conditional_t<std::is_signed_v<T>, __int128, unsigned __int128>;

Register add(Register a, Register b) { return a + b; }
Register subtract(Register a, Register b) { return a - b; }
Register negate(Register a) { return -a; }
Register multiply(Register a, Register b) { return a * b; }
Register multiply_add(Register a, Register b, Register c) { return a * b + c; }

template <class T>
Register wide_product(T a, T b, Register c) {
    return bits_of(a) * bits_of(b) + c;
}

template <class T>
Register high_product(T a, T b, Register c) {
    return static_cast<Register>(Wide<T>{a} * b >> 8 * sizeof(T)) + c;
}

// The manual leaves a division by zero unspecified, and it does not trap.
template <class T>
Register divide(T a, T b) {
    if (b == 0) return ~Register{0};
    return std::is_signed_v<T> && b == T(-1) ? -bits_of(a) : bits_of<T>(a / b);
}

template <class T>
Register remainder(T a, T b) {
    if (b == 0) return ~Register{0};
    return std::is_signed_v<T> && b == T(-1) ? 0 : bits_of<T>(a % b);
}

template <class T>
Register absolute(T a) {
    return a > 0 ? bits_of(a) : -bits_of(a);
}

template <class T>
Register minimum(T a, T b) {
    return bits_of(a < b ? a : b);
}

template <class T>
Register maximum(T a, T b) {
    return bits_of(a > b ? a : b);
}

template <auto function>
uint32_t on_halves(uint32_t a, uint32_t b) {
    return (function(a & 0xffff, b & 0xffff) & 0xffff) | function(a >> 16, b >> 16) << 16;
}

// `extra` has 1 to subtract, 2 to use the carry and 4 to set it.
template <class T>
const Instruction* with_carry(const Instruction* i, Register* r, Thread&) {
    Wide<T> a = as<T>(r[i->operands[1]]), b = as<T>(r[i->operands[2]]);
    if (i->extra & 2) b += r[Special::carry];
    Wide<T> result = i->extra & 1 ? a - b : a + b;
    if (i->extra & 4) r[Special::carry] = result >> 8 * sizeof(T) & 1;
    r[i->operands[0]] = result;
    return i + 1;
}

// Takes the packed types, which are two 16-bit numbers in a register.
template <auto on_unsigned, auto on_signed>
bool emit_packed(Decoder& d) {
    int type = d.choice({"u16x2", "s16x2"});
    if (type < 0) return false;
    d.require_target(90);
    d.emit_plain(type ? lift<on_halves<on_signed>> : lift<on_halves<on_unsigned>>, 3);
    return true;
}

void decode_sum(Decoder& d) {
    bool subtracts = d.operation[0] == 's', uses_carry = d.operation.size() == 4;
    bool sets_carry = d.has("cc");
    if (uses_carry || sets_carry) {
        Handler handler = d.types[0].size == 8 ? with_carry<uint64_t> : with_carry<uint32_t>;
        d.emit_plain(handler, 3).extra = subtracts | uses_carry << 1 | sets_carry << 2;
    } else if (subtracts || !emit_packed<add, add>(d)) {
        d.emit_plain(subtracts ? lift<subtract> : lift<add>, 3);
    }
}

void decode_product(Decoder& d) {
    bool adds = d.operation == "mad";
    int part = d.required_choice({"lo", "hi", "wide"});
    if (part == 0) {
        d.emit_plain(adds ? lift<multiply_add> : lift<multiply>, 3 + adds);
    } else {
        Handler handler = part == 1 ? FOR_INTEGER(d, high_product) : FOR_INTEGER(d, wide_product);
        d.emit(handler, {d.value(), d.value(), d.value(), adds ? d.value() : d.constant(0)});
    }
}

}  // namespace integers

void add_integer_rules(Decoder::Rules& rules) {
    rules["add"] = rules["sub"] = rules["addc"] = rules["subc"] = integers::decode_sum;
    rules["mul"] = rules["mad"] = integers::decode_product;
    rules["neg"] = [](Decoder& d) { d.emit_plain(lift<integers::negate>, 2); };
    rules["abs"] = [](Decoder& d) { d.emit_plain(FOR_INTEGER(d, integers::absolute), 2); };
    rules["div"] = [](Decoder& d) { d.emit_plain(FOR_INTEGER(d, integers::divide), 3); };
    rules["rem"] = [](Decoder& d) { d.emit_plain(FOR_INTEGER(d, integers::remainder), 3); };
    rules["min"] = [](Decoder& d) {
        using integers::minimum;
        if (integers::emit_packed<minimum<uint16_t>, minimum<int16_t>>(d)) return;
        d.emit_plain(FOR_INTEGER(d, minimum), 3);
    };
    rules["max"] = [](Decoder& d) {
        using integers::maximum;
        if (integers::emit_packed<maximum<uint16_t>, maximum<int16_t>>(d)) return;
        d.emit_plain(FOR_INTEGER(d, maximum), 3);
    };
}
