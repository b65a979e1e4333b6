// Finds data races. Each word of memory remembers who last wrote and read it, and when.
#pragma once

#include <memory>
#include <vector>

#include "fault.h"

// One access, packed into a word.
struct Stamp {
    enum Flag : uint64_t { plain = 0, coherent = 1, read_only = 2 };  // atomic or volatile; .nc

    uint64_t bits;

    static Stamp of(uint64_t time, uint32_t thread, uint64_t flags) {
        return {time << 12 | thread << 2 | flags};
    }
    uint64_t time() const { return bits >> 12; }
    uint32_t thread() const { return bits >> 2 & 1023; }
    uint32_t warp() const { return thread() / 32; }
    bool has(Flag flag) const { return bits & flag; }
};

// Which accesses are ordered before the present one. Time moves on at each block and barrier, and
// never goes back, so nothing is ever cleared.
class Order {
public:
    uint64_t now = 0, launch_start = 0, block_start = 0;

    static uint64_t next_time() { return clock + 1; }

    void start_launch() { launch_start = start_block(); }
    uint64_t start_block() { return block_start = pass_barrier(); }
    uint64_t pass_barrier() { return last_barrier = now = ++clock; }
    void pass_warp_barrier(uint32_t warp, uint32_t lanes);

    // Another stream's kernel may have run meanwhile, and its stamps must not pass for our own.
    void resume() {
        if (now != clock) start_launch();
    }

    // Accesses from before `horizon` do not count.
    bool precedes(Stamp earlier, uint32_t thread, uint64_t horizon) const {
        uint64_t time = earlier.time();
        if (time < horizon) return true;
        if (time < block_start) return false;
        if (time < last_barrier || earlier.thread() == thread) return true;
        return !last_met.empty() && earlier.warp() == thread / 32 &&
               time < last_met[thread * 32 + earlier.thread() % 32];
    }

private:
    inline static uint64_t clock = 0;
    uint64_t last_barrier = 0;
    std::vector<uint64_t> last_met;  // by thread and lane: their last warp barrier together
};

// Who is making an access, and how.
struct Accessor {
    const Order& order;
    uint64_t horizon;
    Stamp stamp;
};

class Shadow {
public:
    explicit Shadow(size_t size) : size(size) {}

    void read(size_t offset, size_t count, const Accessor& reader);
    void write(size_t offset, size_t count, const Accessor& writer, const uint8_t* before,
               const uint8_t* after);
    bool was_written(size_t offset, size_t count, uint64_t since);

private:
    // Two readers that are not ordered are enough: no writer can be both of them.
    struct Cell {
        Stamp writer, readers[2];
    };
    // A cell stands for four bytes until something narrower touches the page.
    struct Page {
        std::unique_ptr<Cell[]> cells;
        int shift = 2;
    };
    static constexpr size_t page_size = 1024;

    Page& page_at(size_t offset, size_t count);
    void refine(Page& page, int shift);

    size_t size;
    std::vector<Page> pages;
};
