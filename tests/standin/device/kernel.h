// A kernel as it is run: a list of decoded instructions over one file of 64-bit registers.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#include "memory.h"

struct Instruction;
struct Thread;

// A register's bits above its width mean nothing: whatever reads it cuts them off.
using Register = uint64_t;

// Gives the next instruction, or null when the thread has stopped and has said why.
using Handler = const Instruction* (*)(const Instruction*, Register*, Thread&);

struct Instruction {
    Handler run;
    uint32_t operands[6];  // places in the register file, with results first
    int32_t extra;         // an offset, a distance to jump or a mode
    uint32_t line;
};

// The registers that every file starts with.
enum Special : uint32_t {
    tid = 0,
    ctaid = 3,
    ntid = 6,
    nctaid = 9,
    laneid = 12,
    warpid,
    dynamic_smem_size,
    sink,
    carry,
    scratch,
    special_count = scratch + 4
};

// A shared or local variable. Each has a megabyte of addresses to itself, so that an index which
// strays from one never lands in another.
struct Variable {
    static constexpr int address_bits = 20;

    std::string name;
    uint32_t address, size;
    uint32_t first_register;  // of a local variable, which is kept in the register file
    bool is_dynamic;
};

// Where the shared and local spaces lie among generic addresses.
constexpr uint64_t shared_window = 0x1000'0000'0000, local_window = 0x2000'0000'0000;

struct Parameter {
    uint32_t offset, size;
};

struct Kernel {
    std::string name;
    std::vector<Instruction> code;
    std::vector<uint32_t> tables;  // for instructions with more operands than fit
    std::vector<std::pair<uint32_t, Register>> constants;
    uint32_t register_count = special_count;

    std::vector<Parameter> parameters;
    std::vector<Variable> shared, local;
    uint32_t parameter_size = 0, shared_size = 0, local_size = 0;
    uint32_t max_threads = 1024, required_threads[3] = {};
};

template <class T>
T as(Register bits) {
    if constexpr (std::is_same_v<T, bool>) {
        return bits & 1;
    } else {
        T value;
        memcpy(&value, &bits, sizeof value);
        return value;
    }
}

// Signed integers are extended, as a load or a conversion into a wider register needs.
template <class T>
Register bits_of(T value) {
    if constexpr (std::is_integral_v<T>) {
        return value;
    } else {
        Register bits = 0;
        memcpy(&bits, &value, sizeof value);
        return bits;
    }
}

template <class Result, class... Arguments, size_t... index>
Register call_with(Result (*function)(Arguments...), const uint32_t* operands, const Register* r,
                   std::index_sequence<index...>) {
    return bits_of(function(as<Arguments>(r[operands[index]])...));
}

template <class Result, class... Arguments>
constexpr auto arguments_of(Result (*)(Arguments...)) {
    return std::index_sequence_for<Arguments...>{};
}

// The instruction that computes a plain function.
template <auto function>
[[gnu::flatten]] const Instruction* lift(const Instruction* i, Register* r, Thread&) {
    r[i->operands[0]] = call_with(function, i->operands + 1, r, arguments_of(function));
    return i + 1;
}
