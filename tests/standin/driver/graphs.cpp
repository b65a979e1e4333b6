// Stream capture and graphs. A graph is the chain of tasks that one stream was given.
#include "driver.h"

namespace {

thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

bool forbids_unsafe_calls(const Capture& capture) {
    if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return false;
    if (capture.thread == std::this_thread::get_id()) {
        return capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    }
    return capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL && thread_mode == capture.mode;
}

struct Replay {
    std::shared_ptr<CUgraphExec_st> graph;
    size_t next = 0;
    Task task = nullptr;
    uint64_t overlap_start = 0;

    bool operator()(int64_t& budget) {
        for (; next < graph->nodes.size(); next++) {
            if (!task) start(graph->nodes[next]);
            if (!task(budget)) return false;
            task = nullptr;
        }
        return true;
    }

    void start(const CUgraphNode_st& node) {
        task = node.task;
        if (node.edge == Edge::programmatic) {
            task.target<KernelTask>()->settings.overlaps_since = overlap_start;
        } else {
            overlap_start = Order::next_time();
        }
    }
};

}  // namespace

void spoil(Capture& capture, CUresult code) {
    capture.is_invalid = true;
    throw Fault{code};
}

void refuse_during_capture() {
    for (int device = 0; device < driver.device_count; device++) {
        for (auto& stream : driver.contexts[device].streams) {
            if (stream->capture && forbids_unsafe_calls(*stream->capture)) {
                spoil(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
            }
        }
    }
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
    return enter([&] { std::swap(*mode, thread_mode); });
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
    return enter([&] {
        auto stream = find_stream(handle);
        require(mode >= CU_STREAM_CAPTURE_MODE_GLOBAL && mode <= CU_STREAM_CAPTURE_MODE_RELAXED);
        require(stream != stream->context->legacy_stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
        require(!stream->capture, CUDA_ERROR_ILLEGAL_STATE);
        stream->capture.reset(new Capture{mode, std::this_thread::get_id()});
    });
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
    return enter([&] {
        const Capture* capture = find_stream(handle)->capture.get();
        *status = !capture              ? CU_STREAM_CAPTURE_STATUS_NONE
                  : capture->is_invalid ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                        : CU_STREAM_CAPTURE_STATUS_ACTIVE;
    });
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph) {
    return enter([&] {
        auto stream = find_stream(handle);
        *graph = nullptr;
        require(stream->capture != nullptr, CUDA_ERROR_ILLEGAL_STATE);
        std::unique_ptr<Capture> capture = std::move(stream->capture);
        require(capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED ||
                    capture->thread == std::this_thread::get_id(),
                CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
        require(!capture->is_invalid, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
        *graph = driver.graphs.add(std::make_shared<CUgraph_st>(CUgraph_st{stream->context}));
        std::vector<CUgraphNode_st>& nodes = (*graph)->nodes;
        for (Task& task : capture->tasks) {
            if (task)
                nodes.push_back({std::move(task), nodes.empty() ? Edge::none : Edge::ordinary});
        }
    });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long) {
    return enter([&] {
        working_context();
        CUgraphExec_st copy = {*driver.graphs.get(graph)};
        for (size_t index = 1; index < copy.nodes.size(); index++) {
            require(copy.nodes[index].edge != Edge::none, CUDA_ERROR_NOT_SUPPORTED);
        }
        *executable = driver.executables.add(std::make_shared<CUgraphExec_st>(std::move(copy)));
    });
}

CUresult cuGraphLaunch(CUgraphExec handle, CUstream stream_handle) {
    return enter([&] {
        auto executable = driver.executables.get(handle);
        auto stream = find_stream(stream_handle);
        require(&working_context() == executable->context, CUDA_ERROR_INVALID_CONTEXT);
        if (stream->capture) spoil(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
        driver.counts.graph_launches++;
        submit(*stream, Replay{executable});
    });
}

CUresult cuGraphDestroy(CUgraph graph) {
    return enter([&] { driver.graphs.remove(graph); });
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
    return enter([&] { driver.executables.remove(executable); });
}
