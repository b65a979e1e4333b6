// How anything in the stand-in fails: by throwing what the driver's entry point will return.
#pragma once

#include <cuda.h>

#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <string>

struct Fault {
    CUresult code;
    std::string message = "";
};

[[gnu::format(printf, 1, 2)]] inline std::string format(const char* pattern, ...) {
    char text[512];
    va_list arguments;
    va_start(arguments, pattern);
    vsnprintf(text, sizeof text, pattern, arguments);
    va_end(arguments);
    return text;
}
