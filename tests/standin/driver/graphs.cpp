// Stream capture and graphs. A graph is the list of tasks that one stream was given.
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
        *graph = driver.graphs.add(
            std::make_shared<CUgraph_st>(CUgraph_st{stream->context, std::move(capture->tasks)}));
    });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long) {
    return enter([&] {
        working_context();
        CUgraphExec_st copy = {*driver.graphs.get(graph)};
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
        submit(*stream, [executable, next = size_t{0}, task = Task()](int64_t& budget) mutable {
            for (; next < executable->tasks.size(); next++) {
                if (!task) task = executable->tasks[next];
                if (task && !task(budget)) return false;
                task = nullptr;
            }
            return true;
        });
    });
}

CUresult cuGraphDestroy(CUgraph graph) {
    return enter([&] { driver.graphs.remove(graph); });
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
    return enter([&] { driver.executables.remove(executable); });
}
