// `cvt`, between any two types.
#include <algorithm>
#include <limits>

#include "decoder.h"
#include "floats.h"

namespace conversions {

template <class T>
using Limits = std::numeric_limits<T>;

template <class To, class From>
To convert(From x) {
    if constexpr (std::is_floating_point_v<To>) {
        return canonical(static_cast<To>(x));
    } else if constexpr (std::is_floating_point_v<From>) {
        // The manual's rule: a NaN gives zero, or the top bit if either type has 64 bits.
        bool is_wide = sizeof(From) == 8 || sizeof(To) == 8;
        if (x != x) return static_cast<To>(uint64_t{is_wide} << (8 * sizeof(To) - 1));
        if (x <= static_cast<From>(Limits<To>::min())) return Limits<To>::min();
        return x >= static_cast<From>(Limits<To>::max()) ? Limits<To>::max() : static_cast<To>(x);
    } else {
        return static_cast<To>(x);
    }
}

template <class To, class From>
To clamp(From x) {
    return std::clamp<__int128>(x, Limits<To>::min(), Limits<To>::max());
}

template <class T>
T to_nearest(T x) {
    return std::nearbyint(x);
}
template <class T>
T toward_zero(T x) {
    return std::trunc(x);
}
template <class T>
T downward(T x) {
    return std::floor(x);
}
template <class T>
T upward(T x) {
    return std::ceil(x);
}

// To ten bits after the point, with ties away from zero.
uint32_t to_tensor_float(float x) {
    return (x != x ? 0x7fff'ffff : bits_of(x) + (std::isfinite(x) ? 0x1000 : 0)) & ~0x1fffu;
}

// Calls `visitor` with a value of the C++ type that stands for `type`.
template <class Visitor>
Handler visit(Type type, Visitor visitor) {
    if (type.is_float()) return type.size == 4 ? visitor(float{}) : visitor(double{});
    switch (type.size) {
        case 1: return type.is_signed() ? visitor(int8_t{}) : visitor(uint8_t{});
        case 2: return type.is_signed() ? visitor(int16_t{}) : visitor(uint16_t{});
        case 4: return type.is_signed() ? visitor(int32_t{}) : visitor(uint32_t{});
        default: return type.is_signed() ? visitor(int64_t{}) : visitor(uint64_t{});
    }
}

Handler converter(Type to, Type from, bool saturates) {
    return visit(to, [&](auto target) {
        return visit(from, [&](auto source) -> Handler {
            using To = decltype(target);
            using From = decltype(source);
            if constexpr (std::is_integral_v<To> && std::is_integral_v<From>) {
                if (saturates) return lift<clamp<To, From>>;
            }
            return lift<convert<To, From>>;
        });
    });
}

void decode(Decoder& d) {
    if (d.has("tf32")) {
        d.require_target(80);
        d.required_choice({"rna"});
        d.emit_plain(lift<to_tensor_float>, 2);
        return;
    }
    Type to = d.types[0], from = d.types[1];
    if (!from.kind) d.unsupported();
    Handler handler = converter(to, from, !to.is_float() && d.has("sat"));
    int rounding = from.is_float() ? d.choice({"rni", "rzi", "rmi", "rpi"}) : -1;
    if (rounding < 0) {
        if (from.is_float() && !to.is_float()) d.unsupported();
        return emit_float(d, handler, 1, from, to);
    }

    d.types[0] = from;
    Handler to_whole = std::array{FOR_FLOAT(d, to_nearest), FOR_FLOAT(d, toward_zero),
                                  FOR_FLOAT(d, downward), FOR_FLOAT(d, upward)}[rounding];
    uint32_t target = d.value(), source = d.value();
    if (d.has("ftz") && from.size == 4) {
        d.emit(lift<flush_subnormal>, {Special::scratch, std::exchange(source, Special::scratch)});
    }
    d.emit(to_whole, {Special::scratch, source});
    d.emit(handler, {target, Special::scratch});
}

}  // namespace conversions

void add_conversion_rules(Decoder::Rules& rules) { rules["cvt"] = conversions::decode; }
