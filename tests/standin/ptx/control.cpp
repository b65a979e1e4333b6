// Branches, calls and fences.
#include "decoder.h"

namespace control {

// Only a loop can run for long, so only a jump backwards is charged to the thread's turn.
const Instruction* jump(const Instruction* i, int32_t distance, Thread& thread) {
    if (distance <= 0 && (thread.budget += distance - 1) < 0) {
        return thread.stop(Thread::State::ready, i + distance);
    }
    return i + distance;
}

const Instruction* branch(const Instruction* i, Register*, Thread& thread) {
    return jump(i, i->extra, thread);
}

const Instruction* branch_by_index(const Instruction* i, Register* r, Thread& thread) {
    auto index = as<uint32_t>(r[i->operands[0]]);
    if (index >= i->operands[1]) {
        throw Fault{CUDA_ERROR_INVALID_PC,
                    format("branch to target %u of %u", index, i->operands[1])};
    }
    return jump(i, thread.launch->kernel.tables[i->extra + index], thread);
}

const Instruction* trap(const Instruction*, Register*, Thread&) {
    throw Fault{CUDA_ERROR_LAUNCH_FAILED, "trap"};
}

const Instruction* wait_for_earlier_kernels(const Instruction* i, Register*, Thread& thread) {
    thread.is_early = false;
    thread.launch->has_waited = true;
    return i + 1;
}

// Memory is sequentially consistent here.
void decode_fence(Decoder& d) {
    d.choice({"sc", "acq_rel", "acquire", "release"});
    d.required_choice({"cta", "gl", "gpu", "sys"});
}

}  // namespace control

const Instruction* branch_if(const Instruction* i, Register* r, Thread& thread) {
    return as<bool>(r[i->operands[0]]) ? control::jump(i, i->extra, thread) : i + 1;
}

const Instruction* branch_unless(const Instruction* i, Register* r, Thread& thread) {
    return as<bool>(r[i->operands[0]]) ? i + 1 : control::jump(i, i->extra, thread);
}

const Instruction* call_function(const Instruction* i, Register* r, Thread&) {
    r[i->operands[0]] = reinterpret_cast<Register>(i + 1);
    return i + i->extra;
}

const Instruction* return_to_caller(const Instruction* i, Register* r, Thread&) {
    return reinterpret_cast<const Instruction*>(r[i->operands[0]]);
}

const Instruction* exit_thread(const Instruction* i, Register*, Thread& thread) {
    return thread.stop(Thread::State::exited, i);
}

void add_control_rules(Decoder::Rules& rules) {
    rules["bra"] = [](Decoder& d) {
        d.has("uni");
        d.emit_branch(control::branch);
    };
    rules["brx"] = [](Decoder& d) {
        d.has("uni");
        d.required_choice({"idx"});
        d.emit_indexed_branch(control::branch_by_index);
    };
    rules["call"] = [](Decoder& d) {
        d.has("uni");
        d.emit_call();
    };
    rules["ret"] = [](Decoder& d) {
        d.has("uni");
        d.emit_return();
    };
    rules["exit"] = [](Decoder& d) { d.emit(exit_thread); };
    rules["trap"] = [](Decoder& d) { d.emit(control::trap); };
    rules["membar"] = rules["fence"] = control::decode_fence;
    rules["nanosleep"] = [](Decoder& d) { d.value(); };
    rules["griddepcontrol"] = [](Decoder& d) {
        d.require_target(90);
        if (d.required_choice({"launch_dependents", "wait"})) {
            d.emit(control::wait_for_earlier_kernels);
        }
    };
}
