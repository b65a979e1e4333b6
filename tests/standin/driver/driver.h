// The driver's state, and what each entry point does on its way in and out.
#pragma once

#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "../device/launch.h"
#include "../ptx/module.h"

// Does some of a piece of work, charged to the budget. Tells whether it has finished.
using Task = std::function<bool(int64_t& budget)>;

// It is copied for each replay of a graph, before it has started.
struct KernelTask {
    std::shared_ptr<CUmod_st> module;
    const Kernel* kernel;
    LaunchSettings settings;
    std::shared_ptr<Launch> launch;

    bool operator()(int64_t& budget);
};

// The objects behind handles of one kind, so that a stale or made-up handle is an error.
template <class T>
class Handles {
public:
    T* add(std::shared_ptr<T> object) { return (live[object.get()] = object).get(); }
    void remove(T* handle) { live.erase(get(handle).get()); }
    size_t size() const { return live.size(); }

    std::shared_ptr<T> get(T* handle) const {
        auto found = live.find(handle);
        if (found == live.end()) throw Fault{CUDA_ERROR_INVALID_HANDLE};
        return found->second;
    }

private:
    std::map<T*, std::shared_ptr<T>> live;
};

enum class Edge { none, ordinary, programmatic };

struct CUgraphNode_st {
    Task task;
    Edge edge;  // from the node before
};

struct CUgraph_st {
    CUcontext context;
    std::vector<CUgraphNode_st> nodes;
};

struct CUgraphExec_st : CUgraph_st {};

struct Capture {
    CUstreamCaptureMode mode;
    std::thread::id thread;
    std::vector<Task> tasks;
    bool is_invalid = false;
};

// A point in a stream: it is reached when the stream has finished this many tasks.
struct Mark {
    std::shared_ptr<CUstream_st> stream;
    uint64_t count = 0;

    bool is_reached() const;
};

// Work waits in its stream until somebody waits for it, so a missing wait gives wrong results.
struct CUstream_st : std::enable_shared_from_this<CUstream_st> {
    struct Entry {
        Task task;
        std::vector<Mark> after;
    };

    CUcontext context;
    unsigned flags;
    std::deque<Entry> queue;
    uint64_t finished = 0;
    std::unique_ptr<Capture> capture;

    Mark end() { return {shared_from_this(), finished + queue.size()}; }
};

struct CUevent_st {
    CUcontext context;
    unsigned flags;
    Mark mark;
    bool is_captured = false;
};

struct CUctx_st {
    int device = 0;
    int retained = 0;
    std::shared_ptr<CUstream_st> legacy_stream;
    std::vector<std::shared_ptr<CUstream_st>> streams;  // destroyed ones too, until they are idle
};

struct CUfunc_st {
    std::weak_ptr<CUmod_st> module;
    const Kernel* kernel;
    int max_dynamic_shared_size;
};

struct CUmod_st : Module {
    CUcontext context;
    std::map<std::string, CUfunction> functions;
    bool is_loaded = true;
};

struct Counts {
    uint64_t launches, graph_launches, kernels_run, copies_to_device, copies_to_host,
        copies_on_device, memsets, allocations, modules_loaded;
};

struct Driver {
    std::mutex lock;
    bool is_initialised = false, is_forked = false, runs_backwards = false;
    int device_count = 0, capability = 90;
    CUctx_st contexts[max_devices];
    Handles<CUstream_st> streams;
    Handles<CUevent_st> events;
    Handles<CUmod_st> modules;
    Handles<CUfunc_st> functions;
    Handles<CUgraph_st> graphs;
    Handles<CUgraphExec_st> executables;
    Counts counts = {};

    CUresult failure = CUDA_SUCCESS;  // of a kernel: every later call fails with it
    std::string last_fault;

    void report(const Fault& fault);
};

inline Driver& driver = *new Driver;

inline void require(bool condition, CUresult code = CUDA_ERROR_INVALID_VALUE) {
    if (!condition) throw Fault{code};
}

// Runs the body of an entry point under the lock.
template <class Body>
CUresult enter(Body body) {
    if (!driver.is_initialised || driver.is_forked) return CUDA_ERROR_NOT_INITIALIZED;
    std::lock_guard<std::mutex> guard(driver.lock);
    try {
        body();
        return CUDA_SUCCESS;
    } catch (const Fault& fault) {
        driver.report(fault);
        return fault.code;
    } catch (const std::bad_alloc&) {
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
}

// Both fail if no context is current, and the second also after a kernel has failed. What only
// frees things uses the first, so that a test which has caused a fault leaks nothing.
CUctx_st& current_context();
CUctx_st& working_context();

int device_attribute(CUdevice_attribute attribute);

// Resolves the special handles too.
std::shared_ptr<CUstream_st> find_stream(CUstream handle);
std::shared_ptr<CUstream_st> new_stream(CUctx_st& context, unsigned flags);
void submit(CUstream_st& stream, Task task, Mark after = {});
void synchronise(CUstream_st& stream);
// Finishes all the work of a context, and leaves any failure for a later call to return.
void drain(CUctx_st& context);

// Fails, and spoils the capture, where one that is under way forbids calls that may synchronise.
void refuse_during_capture();
[[noreturn]] void spoil(Capture& capture, CUresult code);
