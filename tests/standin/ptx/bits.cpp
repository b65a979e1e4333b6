// Logic, shifts, bit fields, moves, comparisons and selection.
#include <algorithm>

#include "decoder.h"

namespace bits {

template <class T>
constexpr uint32_t width = 8 * sizeof(T);

Register low_ones(uint32_t count) { return count >= 64 ? ~Register{0} : (1ull << count) - 1; }

Register both(Register a, Register b) { return a & b; }
Register either(Register a, Register b) { return a | b; }
Register differing(Register a, Register b) { return a ^ b; }
Register select(Register a, Register b, bool first) { return first ? a : b; }
Register shift_left(Register a, uint32_t count) { return count >= 64 ? 0 : a << count; }

template <class T>
Register shift_right(T a, uint32_t count) {
    if constexpr (std::is_signed_v<T>) return int64_t{a} >> std::min(count, 63u);
    return count >= 64 ? 0 : bits_of(a) >> count;
}

template <bool left, bool clamps>
uint32_t funnel_shift(uint32_t low, uint32_t high, uint32_t count) {
    count = clamps ? std::min(count, 32u) : count % 32;
    uint64_t joined = uint64_t{high} << 32 | low;
    return left ? joined << count >> 32 : joined >> count;
}

template <class T>
uint32_t leading_zeros(T a) {
    uint64_t value = bits_of(a) & low_ones(width<T>);
    return value ? __builtin_clzll(value) - (64 - width<T>) : width<T>;
}

template <class T>
uint32_t population(T a) {
    return __builtin_popcountll(bits_of(a) & low_ones(width<T>));
}

template <class T>
Register reverse(T a) {
    Register result = 0;
    for (uint32_t bit = 0; bit < width<T>; bit++) result = result << 1 | (bits_of(a) >> bit & 1);
    return result;
}

template <class T>
Register extract_field(T a, uint8_t start, uint8_t length) {
    if (length == 0) return 0;
    Register field = shift_right(a, start);
    if (length >= 64) return field;
    bool negative = std::is_signed_v<T> && field >> (length - 1) & 1;
    return negative ? field | ~low_ones(length) : field & low_ones(length);
}

Register insert_field(Register field, Register base, uint8_t start, uint8_t length) {
    Register mask = shift_left(low_ones(length), start);
    return (base & ~mask) | (shift_left(field, start) & mask);
}

uint32_t permute(uint32_t low, uint32_t high, uint32_t selectors) {
    uint64_t joined = uint64_t{high} << 32 | low;
    uint32_t result = 0;
    for (int place = 0; place < 4; place++, selectors >>= 4) {
        uint32_t byte = joined >> 8 * (selectors & 7) & 0xff;
        if (selectors & 8) byte = byte & 0x80 ? 0xff : 0;
        result |= byte << 8 * place;
    }
    return result;
}

uint32_t look_up_logic(uint32_t a, uint32_t b, uint32_t c, uint8_t table) {
    uint32_t result = 0;
    for (int row = 0; row < 8; row++) {
        if (table >> row & 1)
            result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    }
    return result;
}

// A comparison is the set of outcomes for which it holds.
enum Outcome : uint8_t { less = 1, equal = 2, greater = 4, unordered = 8 };

template <class T>
bool compare(T a, T b, uint8_t outcomes) {
    uint8_t outcome = (a < b) * less | (a == b) * equal | (a > b) * greater;
    return outcomes & (outcome ? outcome : unordered);
}

// `extra` is the number of parts, and the last operand their width.
const Instruction* pack(const Instruction* i, Register* r, Thread&) {
    Register whole = 0;
    uint32_t size = i->operands[5];
    for (int part = 0; part < i->extra; part++) {
        whole |= (r[i->operands[1 + part]] & low_ones(size)) << part * size;
    }
    r[i->operands[0]] = whole;
    return i + 1;
}

const Instruction* unpack(const Instruction* i, Register* r, Thread&) {
    Register whole = r[i->operands[0]];
    for (int part = 0; part < i->extra; part++) {
        r[i->operands[1 + part]] = whole >> part * i->operands[5];
    }
    return i + 1;
}

void decode_move(Decoder& d) {
    if (!d.types[0].kind) d.unsupported();
    Registers to = d.values(), from = d.values();
    if (to.count == 1 && from.count == 1) {
        d.emit(lift<identity>, {to.places[0], from.places[0]});
        return;
    }
    bool packs = to.count == 1;
    auto [parts, count] = packs ? from : to;
    auto [whole, one] = packs ? to : from;
    if (one != 1 || count < 2) d.unsupported();
    uint32_t size = 8 * d.types[0].size / count;
    d.emit(packs ? pack : unpack, {whole[0], parts[0], parts[1], parts[2], parts[3], size}, count);
}

// Both `setp`, which gives predicates, and `set`, which gives a number.
void decode_comparison(Decoder& d) {
    static constexpr uint8_t outcomes[] = {1,  2,  3,  4,  5,  6, 7, 8, 9,
                                           10, 11, 12, 13, 14, 1, 3, 4, 6};
    uint32_t test = d.constant(
        outcomes[d.required_choice({"lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu", "equ",
                                    "leu", "gtu", "neu", "geu", "lo", "ls", "hi", "hs"})]);
    bool gives_number = d.operation == "set";
    Type result_type = d.types[0];
    if (gives_number) d.types[0] = d.types[1];
    Handler handler = d.types[0].is_float() ? FOR_FLOAT(d, compare) : FOR_INTEGER(d, compare);

    int logic = d.choice({"and", "or", "xor"});
    auto [result, opposite] = d.value_and_predicate();
    if (!gives_number && logic < 0 && opposite == Special::sink) {
        d.emit(handler, {result, d.value(), d.value(), test});
        return;
    }
    const uint32_t holds = Special::scratch, fails = holds + 1;
    d.emit(handler, {holds, d.value(), d.value(), test});
    d.emit(lift<complement>, {fails, holds});
    if (logic >= 0) {
        Handler combine = std::array{lift<both>, lift<either>, lift<differing>}[logic];
        uint32_t other = d.value();
        for (uint32_t place : {holds, fails}) d.emit(combine, {place, place, other});
    }
    Register truth = result_type.is_float() && gives_number ? bits_of(1.0f) : ~Register{0};
    d.emit(lift<select>, {result, d.constant(truth), d.constant(0), holds});
    d.emit(lift<identity>, {opposite, fails});
}

void decode_funnel_shift(Decoder& d) {
    static constexpr Handler handlers[2][2] = {
        {lift<funnel_shift<false, false>>, lift<funnel_shift<false, true>>},
        {lift<funnel_shift<true, false>>, lift<funnel_shift<true, true>>}};
    d.emit_plain(handlers[d.required_choice({"r", "l"})][d.required_choice({"wrap", "clamp"})], 4);
}

}  // namespace bits

void add_bit_rules(Decoder::Rules& rules) {
    rules["and"] = [](Decoder& d) { d.emit_plain(lift<bits::both>, 3); };
    rules["or"] = [](Decoder& d) { d.emit_plain(lift<bits::either>, 3); };
    rules["xor"] = [](Decoder& d) { d.emit_plain(lift<bits::differing>, 3); };
    rules["not"] = [](Decoder& d) { d.emit_plain(lift<complement>, 2); };
    rules["lop3"] = [](Decoder& d) { d.emit_plain(lift<bits::look_up_logic>, 5); };
    rules["shl"] = [](Decoder& d) { d.emit_plain(lift<bits::shift_left>, 3); };
    rules["shr"] = [](Decoder& d) { d.emit_plain(FOR_INTEGER(d, bits::shift_right), 3); };
    rules["shf"] = bits::decode_funnel_shift;
    rules["clz"] = [](Decoder& d) { d.emit_plain(FOR_INTEGER(d, bits::leading_zeros), 2); };
    rules["popc"] = [](Decoder& d) { d.emit_plain(FOR_INTEGER(d, bits::population), 2); };
    rules["brev"] = [](Decoder& d) { d.emit_plain(FOR_INTEGER(d, bits::reverse), 2); };
    rules["bfe"] = [](Decoder& d) { d.emit_plain(FOR_INTEGER(d, bits::extract_field), 4); };
    rules["bfi"] = [](Decoder& d) { d.emit_plain(lift<bits::insert_field>, 5); };
    rules["prmt"] = [](Decoder& d) { d.emit_plain(lift<bits::permute>, 4); };
    rules["selp"] = [](Decoder& d) { d.emit_plain(lift<bits::select>, 4); };
    rules["mov"] = bits::decode_move;
    rules["setp"] = rules["set"] = bits::decode_comparison;
}
