// Runs a grid: one block at a time, and in it one thread at a time until that waits or exits.
#pragma once

#include <array>
#include <deque>

#include "kernel.h"

class Launch;

// What the lanes of a warp do together, once all that are named have come.
struct Meeting {
    void (*hold)(const Instruction*, Thread* warp, uint32_t lanes);
    const char* name;
    bool excuses_exited;
};

struct Thread {
    enum class State { ready, at_barrier, at_meeting, exited };

    Launch* launch;
    uint32_t index;
    uint32_t position[3];
    State state;
    const Instruction* next;  // while it waits, the instruction that it waits at
    Register* registers;
    int64_t budget;  // roughly, the instructions left before another thread has its turn
    const Meeting* meeting;
    uint32_t lanes;
    bool is_early;  // the kernels before this one may still be running

    const Instruction* stop(State reason, const Instruction* at) {
        state = reason;
        next = at;
        return nullptr;
    }
};

// The `extra` of a barrier: what it makes of the threads' predicates.
enum class Tally : int32_t { none, any, all, count };

struct LaunchSettings {
    std::array<uint32_t, 3> grid, block;
    uint32_t dynamic_shared_size;
    int device;
    std::vector<uint8_t> parameters;
    // If it may start before earlier kernels end, the time at which the first of them started.
    uint64_t overlaps_since = 0;
};

class Launch {
public:
    struct SharedArray {
        std::vector<uint8_t> bytes;
        Shadow shadow;
    };

    const Kernel& kernel;
    const LaunchSettings settings;
    Order order;
    std::vector<SharedArray> shared;
    bool has_waited = false;  // for the kernels before it, in any thread

    Launch(const Kernel& kernel, LaunchSettings settings, bool backwards);

    // Spends the budget. Tells whether the whole grid has finished.
    bool advance(int64_t& budget);

private:
    void start_block();
    void start_thread(Thread& thread);
    void take_turn(Thread& thread, int64_t& budget);
    bool try_meeting(Thread& thread);
    bool release_waiting();
    void pass_barrier(const Instruction* barrier);
    [[noreturn]] void fail(const Thread& thread, const Instruction* at, const Fault& fault) const;

    const bool backwards;
    uint64_t blocks_started = 0;
    uint32_t block_position[3] = {};
    uint32_t thread_count;
    std::vector<Thread> threads;  // in whole warps: those past the end have always exited
    std::deque<Thread*> ready;
    uint32_t at_meetings[32] = {};  // by warp, the lanes that wait
    std::vector<std::unique_ptr<Register[]>> register_files;
    std::vector<Register*> spare_files;
};
