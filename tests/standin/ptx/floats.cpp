// Floating-point arithmetic. The approximate instructions are exact here.
#include "floats.h"

#include <cfenv>

#include "decoder.h"

namespace floats {

template <class T>
T add(T a, T b) {
    return canonical(a + b);
}
template <class T>
T subtract(T a, T b) {
    return canonical(a - b);
}
template <class T>
T multiply(T a, T b) {
    return canonical(a * b);
}
template <class T>
T divide(T a, T b) {
    return canonical(a / b);
}
template <class T>
T fused(T a, T b, T c) {
    return canonical(std::fma(a, b, c));
}
template <class T>
T reciprocal(T a) {
    return canonical(1 / a);
}
template <class T>
T root(T a) {
    return canonical(std::sqrt(a));
}
template <class T>
T reciprocal_root(T a) {
    return canonical(T(1 / std::sqrt(double{a})));
}
template <class T>
T power_of_two(T a) {
    return canonical(std::exp2(a));
}
template <class T>
T logarithm(T a) {
    return canonical(std::log2(a));
}
template <class T>
T sine(T a) {
    return canonical(std::sin(a));
}
template <class T>
T cosine(T a) {
    return canonical(std::cos(a));
}
template <class T>
T hyperbolic_tangent(T a) {
    return canonical(std::tanh(a));
}
template <class T>
T negate(T a) {
    return canonical(-a);
}
template <class T>
T absolute(T a) {
    return canonical(std::fabs(a));
}
template <class T>
T with_sign(T sign, T magnitude) {
    return std::copysign(magnitude, sign);
}
template <class T>
T saturate(T a) {
    return a > 0 ? std::fmin(a, T{1}) : 0;
}

// A NaN gives way to a number, and -0 is less than +0.
template <class T>
T minimum(T a, T b) {
    return canonical(a < b || b != b || (a == b && std::signbit(a)) ? a : b);
}

template <class T>
T maximum(T a, T b) {
    return canonical(a > b || b != b || (a == b && !std::signbit(a)) ? a : b);
}

template <auto function>
float keeping_nan(float a, float b) {
    return std::isunordered(a, b) ? canonical(NAN) : function(a, b);
}

template <class T>
bool is_of_class(T a, int test) {
    bool subnormal = std::fpclassify(a) == FP_SUBNORMAL, finite = std::isfinite(a);
    return std::array{finite, std::isinf(a), a == a, a != a, finite && !subnormal, subnormal}[test];
}

// A thread loses its turn only at a branch, so no other code runs in the changed mode.
const Instruction* set_rounding(const Instruction* i, Register*, Thread&) {
    fesetround(i->extra);
    return i + 1;
}

void emit_arithmetic(Decoder& d, Handler handler, int input_count) {
    emit_float(d, handler, input_count, d.types[0], d.types[0]);
}

void emit_approximate(Decoder& d, Handler handler, int input_count) {
    d.choice({"approx", "full"});
    emit_arithmetic(d, handler, input_count);
}

void decode_extreme(Decoder& d) {
    bool is_least = d.operation == "min";
    Handler handler = is_least ? FOR_FLOAT(d, minimum) : FOR_FLOAT(d, maximum);
    if (d.types[0].size == 4 && d.has("NaN")) {
        d.require_target(80);
        handler = is_least ? lift<keeping_nan<minimum<float>>> : lift<keeping_nan<maximum<float>>>;
    }
    emit_arithmetic(d, handler, 2);
}

void decode_class_test(Decoder& d) {
    int test =
        d.required_choice({"finite", "infinite", "number", "notanumber", "normal", "subnormal"});
    d.emit(FOR_FLOAT(d, is_of_class), {d.value(), d.value(), d.constant(test)});
}

}  // namespace floats

void emit_float(Decoder& d, Handler handler, int input_count, Type input, Type result) {
    int rounding = d.choice({"rn", "rz", "rm", "rp"});
    bool flushes = d.has("ftz");
    uint32_t target = d.value(), inputs[3] = {};
    for (uint32_t index = 0; index < static_cast<uint32_t>(input_count); index++) {
        inputs[index] = d.value();
        if (flushes && input.is_float() && input.size == 4) {
            d.emit(lift<flush_subnormal>, {Special::scratch + index, inputs[index]});
            inputs[index] = Special::scratch + index;
        }
    }
    static constexpr int modes[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
    if (rounding > 0) d.emit(floats::set_rounding, {}, modes[rounding]);
    d.emit(handler, {target, inputs[0], inputs[1], inputs[2]});
    if (rounding > 0) d.emit(floats::set_rounding, {}, FE_TONEAREST);

    if (!result.is_float()) return;
    if (flushes && result.size == 4) d.emit(lift<flush_subnormal>, {target, target});
    if (d.has("sat")) {
        using floats::saturate;
        d.emit(result.size == 4 ? lift<saturate<float>> : lift<saturate<double>>, {target, target});
    }
}

void add_float_rules(Decoder::Rules& rules) {
    using namespace floats;
    rules["add"] = [](Decoder& d) { emit_arithmetic(d, FOR_FLOAT(d, add), 2); };
    rules["sub"] = [](Decoder& d) { emit_arithmetic(d, FOR_FLOAT(d, subtract), 2); };
    rules["mul"] = [](Decoder& d) { emit_arithmetic(d, FOR_FLOAT(d, multiply), 2); };
    rules["fma"] = rules["mad"] = [](Decoder& d) { emit_arithmetic(d, FOR_FLOAT(d, fused), 3); };
    rules["neg"] = [](Decoder& d) { emit_arithmetic(d, FOR_FLOAT(d, negate), 1); };
    rules["abs"] = [](Decoder& d) { emit_arithmetic(d, FOR_FLOAT(d, absolute), 1); };
    rules["div"] = [](Decoder& d) { emit_approximate(d, FOR_FLOAT(d, divide), 2); };
    rules["rcp"] = [](Decoder& d) { emit_approximate(d, FOR_FLOAT(d, reciprocal), 1); };
    rules["sqrt"] = [](Decoder& d) { emit_approximate(d, FOR_FLOAT(d, root), 1); };
    rules["rsqrt"] = [](Decoder& d) { emit_approximate(d, FOR_FLOAT(d, reciprocal_root), 1); };
    rules["ex2"] = [](Decoder& d) { emit_approximate(d, FOR_FLOAT(d, power_of_two), 1); };
    rules["lg2"] = [](Decoder& d) { emit_approximate(d, FOR_FLOAT(d, logarithm), 1); };
    rules["sin"] = [](Decoder& d) { emit_approximate(d, FOR_FLOAT(d, sine), 1); };
    rules["cos"] = [](Decoder& d) { emit_approximate(d, FOR_FLOAT(d, cosine), 1); };
    rules["tanh"] = [](Decoder& d) { emit_approximate(d, FOR_FLOAT(d, hyperbolic_tangent), 1); };
    rules["copysign"] = [](Decoder& d) { d.emit_plain(FOR_FLOAT(d, with_sign), 3); };
    rules["min"] = rules["max"] = decode_extreme;
    rules["testp"] = decode_class_test;
}
