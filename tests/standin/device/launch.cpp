#include "launch.h"

#include <algorithm>

namespace {

constexpr int64_t turn_length = 200'000;

void unflatten(uint64_t index, const std::array<uint32_t, 3>& shape, uint32_t* position) {
    for (int axis = 0; axis < 3; axis++) {
        position[axis] = index % shape[axis];
        index /= shape[axis];
    }
}

std::string whereabouts(const Thread& thread) {
    if (thread.state == Thread::State::exited) {
        return format("thread %u has exited or does not exist", thread.index);
    }
    return format("thread %u waits at line %u", thread.index, thread.next->line);
}

bool waits_with(const Thread& other, const Thread& thread) {
    if (other.state == Thread::State::exited) return thread.meeting->excuses_exited;
    return other.state == Thread::State::at_meeting && other.next == thread.next &&
           other.lanes == thread.lanes;
}

}  // namespace

Launch::Launch(const Kernel& kernel, LaunchSettings given, bool backwards)
    : kernel(kernel), settings(std::move(given)), backwards(backwards) {
    thread_count = settings.block[0] * settings.block[1] * settings.block[2];
    threads.resize((thread_count + 31) / 32 * 32);
    for (uint32_t index = 0; index < threads.size(); index++) {
        Thread& thread = threads[index];
        thread.launch = this;
        thread.index = index;
        thread.state = Thread::State::exited;
        unflatten(index, settings.block, thread.position);
    }
    for (const Variable& variable : kernel.shared) {
        size_t size = variable.is_dynamic ? settings.dynamic_shared_size : variable.size;
        shared.push_back({std::vector<uint8_t>(size), Shadow(size + 16)});
    }
    order.start_launch();
}

bool Launch::advance(int64_t& budget) {
    uint64_t block_count = uint64_t{settings.grid[0]} * settings.grid[1] * settings.grid[2];
    order.resume();
    while (true) {
        if (ready.empty() && !release_waiting()) {
            if (blocks_started == block_count) break;
            uint64_t block = backwards ? block_count - 1 - blocks_started : blocks_started;
            unflatten(block, settings.grid, block_position);
            start_block();
        }
        if (budget <= 0) return false;
        Thread& thread = *ready.front();
        ready.pop_front();
        take_turn(thread, budget);
    }
    // The next kernel waits for this one alone, so the chain would be broken.
    if (settings.overlaps_since && !has_waited) {
        fail(threads[0], threads[0].next,
             {CUDA_ERROR_LAUNCH_FAILED, "race: starts early and has no griddepcontrol.wait"});
    }
    return true;
}

void Launch::start_block() {
    blocks_started++;
    order.start_block();
    for (SharedArray& array : shared) poison(array.bytes.data(), array.bytes.size());
    for (uint32_t index = 0; index < thread_count; index++) {
        threads[index].stop(Thread::State::ready, kernel.code.data());
        backwards ? ready.push_front(&threads[index]) : ready.push_back(&threads[index]);
    }
}

// A thread takes over the registers of one that has exited, with the constants still in place.
void Launch::start_thread(Thread& thread) {
    if (spare_files.empty()) {
        Register* file = register_files.emplace_back(new Register[kernel.register_count]).get();
        for (auto [place, value] : kernel.constants) file[place] = value;
        std::copy_n(settings.block.data(), 3, file + Special::ntid);
        std::copy_n(settings.grid.data(), 3, file + Special::nctaid);
        file[Special::dynamic_smem_size] = settings.dynamic_shared_size;
        spare_files.push_back(file);
    }
    Register* file = thread.registers = spare_files.back();
    spare_files.pop_back();
    thread.is_early = settings.overlaps_since;
    std::copy_n(thread.position, 3, file + Special::tid);
    std::copy_n(block_position, 3, file + Special::ctaid);
    file[Special::laneid] = thread.index % 32;
    file[Special::warpid] = thread.index / 32;
    for (const Variable& variable : kernel.local) {
        poison(reinterpret_cast<uint8_t*>(file + variable.first_register), variable.size);
    }
}

void Launch::take_turn(Thread& thread, int64_t& budget) {
    if (!thread.registers) start_thread(thread);
    Register* registers = thread.registers;
    const Instruction* at = thread.next;
    thread.budget = turn_length;
    try {
        while (at) at = at->run(at, registers, thread);
    } catch (const Fault& fault) {
        fail(thread, at, fault);
    }
    budget -= turn_length - thread.budget + 32;

    if (thread.state == Thread::State::ready) {
        ready.push_back(&thread);
    } else if (thread.state == Thread::State::exited) {
        spare_files.push_back(std::exchange(thread.registers, nullptr));
    } else if (thread.state == Thread::State::at_meeting) {
        uint32_t waiting = at_meetings[thread.index / 32] |= 1u << thread.index % 32;
        if ((waiting & thread.lanes) == thread.lanes) try_meeting(thread);
    }
}

bool Launch::try_meeting(Thread& thread) {
    Thread* warp = &threads[thread.index / 32 * 32];
    for (uint32_t lane = 0; lane < 32; lane++) {
        if (thread.lanes >> lane & 1 && !waits_with(warp[lane], thread)) return false;
    }
    uint32_t& waiting = at_meetings[thread.index / 32];
    uint32_t present = waiting & thread.lanes;
    const Instruction* at = thread.next;
    try {
        thread.meeting->hold(at, warp, present);
    } catch (const Fault& fault) {
        fail(thread, at, fault);
    }
    waiting &= ~present;
    // The warp runs on ahead of the others, which shows more races and keeps fewer threads alive.
    for (uint32_t count = 0; count < 32; count++) {
        uint32_t lane = backwards ? count : 31 - count;
        if (!(present >> lane & 1)) continue;
        warp[lane].stop(Thread::State::ready, at + 1);
        ready.push_front(&warp[lane]);
    }
    return true;
}

// No thread can run. Tells whether any is left, having released some.
bool Launch::release_waiting() {
    Thread *first = nullptr, *stranded = nullptr;
    for (Thread& thread : threads) {
        if (thread.state == Thread::State::at_meeting) {
            if (try_meeting(thread)) return true;
            if (!stranded) stranded = &thread;
        }
        if (thread.state == Thread::State::at_barrier && !first) first = &thread;
    }
    for (uint32_t lane = 0; stranded && lane < 32; lane++) {
        const Thread& other = threads[stranded->index / 32 * 32 + lane];
        if (stranded->lanes >> lane & 1 && !waits_with(other, *stranded)) {
            std::string what = format("divergent %s: ", stranded->meeting->name);
            fail(*stranded, stranded->next, {CUDA_ERROR_LAUNCH_FAILED, what + whereabouts(other)});
        }
    }
    if (!first) return false;
    for (const Thread& other : threads) {
        if (other.state != Thread::State::exited && other.next != first->next) {
            std::string what = "divergent barrier: " + whereabouts(other);
            fail(*first, first->next, {CUDA_ERROR_LAUNCH_FAILED, what});
        }
    }
    pass_barrier(first->next);
    return true;
}

void Launch::pass_barrier(const Instruction* barrier) {
    order.pass_barrier();
    for (Thread& thread : threads) {
        if (thread.state == Thread::State::exited) continue;
        thread.stop(Thread::State::ready, barrier + 1);
        backwards ? ready.push_front(&thread) : ready.push_back(&thread);
    }
    auto tally = static_cast<Tally>(barrier->extra);
    if (tally == Tally::none) return;

    Register result = 0;
    for (Thread* thread : ready) result += as<bool>(thread->registers[barrier->operands[1]]);
    if (tally != Tally::count) result = tally == Tally::any ? result > 0 : result == ready.size();
    for (Thread* thread : ready) thread->registers[barrier->operands[0]] = result;
}

void Launch::fail(const Thread& thread, const Instruction* at, const Fault& fault) const {
    const uint32_t *block = block_position, *position = thread.position;
    std::string where = format(", line %u, block (%u,%u,%u), thread (%u,%u,%u): ", at->line,
                               block[0], block[1], block[2], position[0], position[1], position[2]);
    throw Fault{fault.code, "kernel " + kernel.name + where + fault.message};
}
