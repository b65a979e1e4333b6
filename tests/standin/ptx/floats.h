// How the device's floats differ from the host's.
#pragma once

#include <cmath>

#include "../device/kernel.h"

// Arithmetic in 32 bits gives one NaN only. In 64 bits it keeps payloads, as the host does.
inline float canonical(float x) { return x == x ? x : as<float>(0x7fff'ffff); }
inline double canonical(double x) { return x; }

inline float flush_subnormal(float x) {
    return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.0f, x) : x;
}
