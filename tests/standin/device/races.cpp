#include "races.h"

#include <algorithm>
#include <cstring>

namespace {

[[noreturn, gnu::cold]] void report_race(const char* action, const char* earlier_action,
                                         Stamp earlier, const Order& order) {
    const char* where =
        earlier.time() < order.block_start ? "of another block" : "with no barrier between";
    throw Fault{CUDA_ERROR_LAUNCH_FAILED, format("race: %s what thread %u %s, %s", action,
                                                 earlier.thread(), earlier_action, where)};
}

[[noreturn, gnu::cold]] void report_stale_cache() {
    throw Fault{CUDA_ERROR_LAUNCH_FAILED, "race: ld.global.nc of bytes that this launch writes"};
}

[[gnu::always_inline]] inline bool follows(const Accessor& accessor, Stamp earlier) {
    return accessor.order.precedes(earlier, accessor.stamp.thread(), accessor.horizon);
}

bool both_coherent(Stamp a, Stamp b) { return a.has(Stamp::coherent) && b.has(Stamp::coherent); }

// That the bytes went through the read-only cache is remembered for the whole launch.
void replace_reader(Stamp& slot, const Accessor& reader) {
    bool cached = slot.has(Stamp::read_only) && slot.time() >= reader.horizon;
    slot.bits = reader.stamp.bits | (cached ? Stamp::read_only : Stamp::plain);
}

}  // namespace

void Order::pass_warp_barrier(uint32_t warp, uint32_t lanes) {
    now = ++clock;
    last_met.resize(1024 * 32);
    for (uint32_t a = 0; a < 32; a++) {
        for (uint32_t b = 0; b < 32; b++) {
            if (lanes >> a & lanes >> b & 1) last_met[(warp * 32 + a) * 32 + b] = now;
        }
    }
}

void Shadow::refine(Page& page, int shift) {
    size_t count = (std::min(size, page_size) + 3) >> shift;
    auto cells = std::make_unique<Cell[]>(count);
    for (size_t i = 0; page.cells && i < count; i++) cells[i] = page.cells[i >> 2];
    page = {std::move(cells), shift};
}

// Accesses are aligned to their size, so none crosses a page.
inline Shadow::Page& Shadow::page_at(size_t offset, size_t count) {
    if (pages.empty()) pages.resize(size / page_size + 1);
    Page& page = pages[offset / page_size];
    if (count < 4 && page.shift) refine(page, 0);
    if (!page.cells) refine(page, 2);
    return page;
}

bool Shadow::was_written(size_t offset, size_t count, uint64_t since) {
    Page& page = page_at(offset, count);
    Cell* first = &page.cells[offset % page_size >> page.shift];
    return std::any_of(first, first + (count >> page.shift),
                       [&](const Cell& cell) { return cell.writer.time() >= since; });
}

void Shadow::read(size_t offset, size_t count, const Accessor& reader) {
    Page& page = page_at(offset, count);
    Cell* cell = &page.cells[offset % page_size >> page.shift];
    for (Cell* end = cell + (count >> page.shift); cell < end; cell++) {
        if (cell->writer.time() >= reader.horizon) {
            if (reader.stamp.has(Stamp::read_only)) report_stale_cache();
            if (!follows(reader, cell->writer) && !both_coherent(reader.stamp, cell->writer)) {
                report_race("reads", "wrote", cell->writer, reader.order);
            }
        }
        auto& [first, second] = cell->readers;
        if (follows(reader, first)) {
            replace_reader(first, reader);
        } else if (second.warp() == first.warp() || follows(reader, second)) {
            replace_reader(second, reader);
        }
    }
}

void Shadow::write(size_t offset, size_t count, const Accessor& writer, const uint8_t* before,
                   const uint8_t* after) {
    Page& page = page_at(offset, count);
    Cell* cell = &page.cells[offset % page_size >> page.shift];
    size_t step = 1 << page.shift;
    for (size_t at = 0; at < count; at += step, cell++) {
        for (Stamp reader : cell->readers) {
            if (reader.time() < writer.horizon) continue;
            if (reader.has(Stamp::read_only)) report_stale_cache();
            if (!follows(writer, reader) && !both_coherent(writer.stamp, reader)) {
                report_race("writes", "read", reader, writer.order);
            }
        }
        // Of two writers that may overlap, the earlier stays: this thread does not follow it.
        if (follows(writer, cell->writer)) {
            cell->writer = writer.stamp;
        } else if (!both_coherent(writer.stamp, cell->writer) &&
                   memcmp(before + at, after + at, step) != 0) {
            report_race("overwrites", "wrote", cell->writer, writer.order);
        }
    }
}
