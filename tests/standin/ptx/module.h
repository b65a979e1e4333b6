// Loads PTX text.
#pragma once

#include "../device/kernel.h"

class Module {
public:
    std::map<std::string, Kernel> kernels;
    std::map<std::string, Allocation*> variables;

    // `capability` is the device's, as in sm_90.
    void load(const char* text, int device, int capability);
    void release_variables();
};
