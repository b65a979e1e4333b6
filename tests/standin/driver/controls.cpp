// What tests can ask of the stand-in, beyond CUDA. `controls.py` is the other side.
#include "driver.h"

using Guard = std::lock_guard<std::mutex>;

extern "C" {

// Gives -1 for a name that it does not know.
int64_t standin_count(const char* name) {
    Guard guard(driver.lock);
    const Counts& counts = driver.counts;
    const std::pair<const char*, uint64_t> table[] = {
        {"launches", counts.launches},
        {"graph_launches", counts.graph_launches},
        {"kernels_run", counts.kernels_run},
        {"copies_to_device", counts.copies_to_device},
        {"copies_to_host", counts.copies_to_host},
        {"copies_on_device", counts.copies_on_device},
        {"memsets", counts.memsets},
        {"allocations", counts.allocations},
        {"modules_loaded", counts.modules_loaded},
        {"live_bytes", memory.used},
        {"live_modules", driver.modules.size()},
        {"live_graphs", driver.graphs.size() + driver.executables.size()},
        {"memory_limit", memory.limit},
    };
    for (auto [known, count] : table) {
        if (strcmp(name, known) == 0) return count;
    }
    return -1;
}

void standin_reset_counts() {
    Guard guard(driver.lock);
    driver.counts = {};
}

// Empty if there has been none. It stays valid until this thread asks again.
const char* standin_last_fault() {
    thread_local std::string copy;
    Guard guard(driver.lock);
    copy = driver.last_fault;
    return copy.c_str();
}

void standin_clear_fault() {
    Guard guard(driver.lock);
    driver.failure = CUDA_SUCCESS;
    driver.last_fault.clear();
}

void standin_finish() {
    Guard guard(driver.lock);
    for (CUctx_st& context : driver.contexts) drain(context);
}

void standin_set_memory_limit(size_t size) {
    Guard guard(driver.lock);
    memory.limit = size;
}

// Gives the former setting.
bool standin_set_backwards(bool backwards) {
    Guard guard(driver.lock);
    return std::exchange(driver.runs_backwards, backwards);
}
}
