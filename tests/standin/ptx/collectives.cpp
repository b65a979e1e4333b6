// What threads do together: barriers, shuffles, votes and the tensor cores' products.
#include "decoder.h"
#include "floats.h"

namespace collectives {

constexpr int mask_slot = 5;

const Instruction* wait_at_barrier(const Instruction* i, Register*, Thread& thread) {
    return thread.stop(Thread::State::at_barrier, i);
}

template <const Meeting& meeting>
const Instruction* wait_for_lanes(const Instruction* i, Register* r, Thread& thread) {
    thread.meeting = &meeting;
    thread.lanes = r[i->operands[mask_slot]];
    if (!(thread.lanes >> thread.index % 32 & 1)) {
        throw Fault{
            CUDA_ERROR_ILLEGAL_INSTRUCTION,
            format("the mask %#x of a %s leaves this lane out", thread.lanes, meeting.name)};
    }
    return thread.stop(Thread::State::at_meeting, i);
}

template <class Action>
void for_lanes(uint32_t lanes, Action action) {
    for (; lanes; lanes &= lanes - 1) action(__builtin_ctz(lanes));
}

void order_memory(const Instruction*, Thread* warp, uint32_t lanes) {
    warp->launch->order.pass_warp_barrier(warp->index / 32, lanes);
}

enum Direction { up, down, butterfly, indexed };

void shuffle(const Instruction* i, Thread* warp, uint32_t lanes) {
    auto [result, in_range, source, distance, bounds, mask] = i->operands;
    // What comes from a lane outside the mask is undefined.
    Register offered[32];
    poison(reinterpret_cast<uint8_t*>(offered), sizeof offered);
    for (int lane = 0; lane < 32; lane++) {
        if (lanes >> lane & 1) offered[lane] = warp[lane].registers[source];
    }
    for (int lane = 0; lane < 32; lane++) {
        if (!(lanes >> lane & 1)) continue;
        Register* r = warp[lane].registers;
        int step = r[distance] & 31, segment = r[bounds] >> 8 & 31;
        int first = lane & segment, limit = first | (r[bounds] & 31 & ~segment);
        int other =
            std::array{lane - step, lane + step, lane ^ step, first | (step & ~segment)}[i->extra];
        bool is_valid = i->extra == up ? other >= limit : other <= limit;
        r[result] = offered[is_valid ? other : lane];
        r[in_range] = is_valid;
    }
}

void vote(const Instruction* i, Thread* warp, uint32_t lanes) {
    uint32_t ayes = 0;
    for_lanes(lanes, [&](int lane) {
        ayes |= uint32_t{as<bool>(warp[lane].registers[i->operands[1]])} << lane;
    });
    Register outcomes[] = {ayes == lanes, ayes != 0, ayes == 0 || ayes == lanes, ayes};
    for_lanes(lanes, [&](int lane) { warp[lane].registers[i->operands[0]] = outcomes[i->extra]; });
}

// D[16,8] = A[16,8] B[8,8] + C. The table lists the registers of D, A, B and C in turn.
void multiply_matrices(const Instruction* i, Thread* warp, uint32_t) {
    const uint32_t* places = &warp->launch->kernel.tables[i->extra];
    float a[16][8], b[8][8];
    for (int lane = 0; lane < 32; lane++) {
        // The tensor cores ignore the low 13 bits.
        auto input = [&](int slot) {
            return as<float>(warp[lane].registers[places[slot]] & ~0x1fff);
        };
        int group = lane / 4, member = lane % 4;
        for (int n = 0; n < 4; n++) a[group + n % 2 * 8][member + n / 2 * 4] = input(4 + n);
        for (int n = 0; n < 2; n++) b[member + n * 4][group] = input(8 + n);
    }
    for (int lane = 0; lane < 32; lane++) {
        Register* r = warp[lane].registers;
        double totals[4];
        for (int n = 0; n < 4; n++) {
            int row = lane / 4 + n / 2 * 8, column = lane % 4 * 2 + n % 2;
            totals[n] = as<float>(r[places[10 + n]]);
            for (int k = 0; k < 8; k++) totals[n] += double{a[row][k]} * b[k][column];
        }
        for (int n = 0; n < 4; n++)
            r[places[n]] = bits_of(canonical(static_cast<float>(totals[n])));
    }
}

constexpr Meeting warp_barrier = {order_memory, "warp barrier", true};
constexpr Meeting shuffling = {shuffle, "shuffle", false};
constexpr Meeting voting = {vote, "vote", true};
constexpr Meeting multiplying = {multiply_matrices, "mma", false};

void decode_barrier(Decoder& d) {
    d.has("cta");
    d.has("aligned");
    bool is_of_warp = d.has("warp"), reduces = d.required_choice({"sync", "red"});
    if (is_of_warp) {
        d.emit(wait_for_lanes<warp_barrier>, {0, 0, 0, 0, 0, d.value()});
        return;
    }
    int tally = reduces ? 1 + d.required_choice({"or", "and", "popc"}) : 0;
    uint32_t result = reduces ? d.value() : 0;
    d.value();  // Which barrier it is makes no difference, as the whole block takes part.
    d.emit(wait_at_barrier, {result, reduces ? d.value() : 0}, tally);
}

void decode_shuffle(Decoder& d) {
    d.required_choice({"sync"});
    int direction = d.required_choice({"up", "down", "bfly", "idx"});
    auto [result, in_range] = d.value_and_predicate();
    d.emit(wait_for_lanes<shuffling>,
           {result, in_range, d.value(), d.value(), d.value(), d.value()}, direction);
}

void decode_vote(Decoder& d) {
    d.required_choice({"sync"});
    int question = d.required_choice({"all", "any", "uni", "ballot"});
    d.emit(wait_for_lanes<voting>, {d.value(), d.value(), 0, 0, 0, d.value()}, question);
}

void decode_matrix_product(Decoder& d) {
    for (Word modifier : {"sync", "aligned", "m16n8k8", "row", "col", "tf32", "tf32"}) {
        d.required_choice({modifier});
    }
    d.require_target(80);
    std::vector<uint32_t>& tables = d.kernel.tables;
    int32_t start = tables.size();
    for (uint32_t count : {4, 4, 2, 4}) {
        Registers fragment = d.values();
        if (fragment.count != count) d.unsupported();
        tables.insert(tables.end(), fragment.places, fragment.places + count);
    }
    d.emit(wait_for_lanes<multiplying>, {0, 0, 0, 0, 0, d.constant(~0u)}, start);
}

}  // namespace collectives

void add_warp_rules(Decoder::Rules& rules) {
    rules["bar"] = rules["barrier"] = collectives::decode_barrier;
    rules["shfl"] = collectives::decode_shuffle;
    rules["vote"] = collectives::decode_vote;
    rules["mma"] = collectives::decode_matrix_product;
}
