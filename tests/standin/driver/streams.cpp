// Streams and events, and the running of their work.
#include <algorithm>

#include "driver.h"

namespace {

// In instructions, roughly: what a query runs, and how long a wait keeps the lock.
constexpr int64_t slice_length = 5'000'000;
// A card's queue is finite too: the host waits when it is full.
constexpr size_t max_queue_length = 4096;

bool blocks_with_legacy(const CUstream_st& stream) {
    return !(stream.flags & CU_STREAM_NON_BLOCKING);
}

// Runs what the mark needs and nothing else.
bool advance(const Mark& mark, int64_t& budget) {
    while (!mark.is_reached()) {
        CUstream_st::Entry& entry = mark.stream->queue.front();
        for (const Mark& earlier : entry.after) {
            if (!advance(earlier, budget)) return false;
        }
        if (entry.task && !entry.task(budget)) return false;
        mark.stream->queue.pop_front();
        mark.stream->finished++;
    }
    return true;
}

bool run_slice(const Mark& mark) {
    int64_t budget = slice_length;
    try {
        return advance(mark, budget);
    } catch (const Fault& fault) {
        driver.failure = fault.code;
        driver.report(fault);
        for (CUctx_st& context : driver.contexts) {
            for (auto& stream : context.streams) {
                stream->finished += std::exchange(stream->queue, {}).size();
            }
        }
        return true;
    }
}

void wait_for(const Mark& mark) {
    while (!run_slice(mark)) {
        driver.lock.unlock();
        std::this_thread::yield();
        driver.lock.lock();
    }
}

void check_reached(const Mark& mark, bool waits) {
    if (waits) {
        refuse_during_capture();
        wait_for(mark);
    }
    require(run_slice(mark), CUDA_ERROR_NOT_READY);
    require(!driver.failure, driver.failure);
}

// The legacy stream and the blocking streams wait for each other.
std::vector<Mark> implicit_waits(CUstream_st& stream) {
    std::vector<Mark> marks;
    CUctx_st& context = *stream.context;
    if (&stream != context.legacy_stream.get()) {
        if (blocks_with_legacy(stream)) marks.push_back(context.legacy_stream->end());
        return marks;
    }
    for (auto& other : context.streams) {
        if (other.get() == &stream || !blocks_with_legacy(*other)) continue;
        if (other->capture) spoil(*other->capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
        marks.push_back(other->end());
    }
    return marks;
}

void check_stream(CUstream_st& stream, bool waits) {
    if (stream.capture) spoil(*stream.capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    if (&stream == stream.context->legacy_stream.get()) {
        for (const Mark& mark : implicit_waits(stream)) check_reached(mark, waits);
    }
    check_reached(stream.end(), waits);
}

Mark mark_of(CUevent handle) {
    auto event = driver.events.get(handle);
    require(!event->is_captured, CUDA_ERROR_CAPTURED_EVENT);
    return event->mark;
}

}  // namespace

bool Mark::is_reached() const { return !stream || stream->finished >= count; }

std::shared_ptr<CUstream_st> new_stream(CUctx_st& context, unsigned flags) {
    auto is_dead = [](auto& stream) { return stream.use_count() == 1 && stream->queue.empty(); };
    auto& streams = context.streams;
    streams.erase(std::remove_if(streams.begin(), streams.end(), is_dead), streams.end());
    auto stream = std::make_shared<CUstream_st>();
    stream->context = &context;
    stream->flags = flags;
    return streams.emplace_back(stream);
}

std::shared_ptr<CUstream_st> find_stream(CUstream handle) {
    require(!driver.failure, driver.failure);
    if (!handle || handle == CU_STREAM_LEGACY) return current_context().legacy_stream;
    if (handle != CU_STREAM_PER_THREAD) return driver.streams.get(handle);

    thread_local std::shared_ptr<CUstream_st> own_streams[max_devices];
    CUctx_st& context = current_context();
    auto& stream = own_streams[context.device];
    if (!stream) stream = new_stream(context, CU_STREAM_DEFAULT);
    return stream;
}

void submit(CUstream_st& stream, Task task, Mark after) {
    if (stream.capture) {
        require(!stream.capture->is_invalid, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
        stream.capture->tasks.push_back(std::move(task));
        return;
    }
    std::vector<Mark> marks = implicit_waits(stream);
    if (!after.is_reached()) marks.push_back(after);
    stream.queue.push_back({std::move(task), std::move(marks)});
    if (stream.queue.size() > max_queue_length) {
        wait_for({stream.shared_from_this(), stream.finished + 1});
    }
}

void synchronise(CUstream_st& stream) { check_stream(stream, true); }

void drain(CUctx_st& context) {
    std::vector<Mark> ends;
    for (auto& stream : context.streams) ends.push_back(stream->end());
    for (const Mark& end : ends) wait_for(end);
}

CUresult cuCtxSynchronize() {
    return enter([&] {
        CUctx_st& context = working_context();
        for (auto& stream : context.streams) {
            if (stream->capture) spoil(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
        }
        drain(context);
        require(!driver.failure, driver.failure);
    });
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
    return enter([&] {
        require(flags <= CU_STREAM_NON_BLOCKING);
        *stream = driver.streams.add(new_stream(working_context(), flags));
    });
}

CUresult cuStreamDestroy(CUstream stream) {
    return enter([&] {
        driver.streams.get(stream)->capture.reset();
        driver.streams.remove(stream);
    });
}

CUresult cuStreamSynchronize(CUstream stream) {
    return enter([&] { synchronise(*find_stream(stream)); });
}

CUresult cuStreamQuery(CUstream stream) {
    return enter([&] { check_stream(*find_stream(stream), false); });
}

CUresult cuStreamWaitEvent(CUstream handle, CUevent event_handle, unsigned flags) {
    return enter([&] {
        require(flags == 0);
        auto stream = find_stream(handle);
        auto event = driver.events.get(event_handle);
        if (event->is_captured) {
            // A capture that forks into other streams is not modelled.
            require(event->mark.stream == stream && stream->capture, CUDA_ERROR_NOT_SUPPORTED);
        } else if (!stream->capture) {
            submit(*stream, nullptr, event->mark);
        } else if (event->mark.stream) {
            spoil(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
        }
    });
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
    return enter([&] {
        *event =
            driver.events.add(std::make_shared<CUevent_st>(CUevent_st{&working_context(), flags}));
    });
}

CUresult cuEventDestroy(CUevent event) {
    return enter([&] { driver.events.remove(event); });
}

CUresult cuEventRecord(CUevent event_handle, CUstream handle) {
    return enter([&] {
        auto stream = find_stream(handle);
        auto event = driver.events.get(event_handle);
        require(event->context == stream->context, CUDA_ERROR_INVALID_HANDLE);
        submit(*stream, nullptr);
        event->mark = stream->end();
        event->is_captured = stream->capture != nullptr;
    });
}

CUresult cuEventSynchronize(CUevent event) {
    return enter([&] { check_reached(mark_of(event), true); });
}

CUresult cuEventQuery(CUevent event) {
    return enter([&] { check_reached(mark_of(event), false); });
}

// Always a millisecond, so that no time from the stand-in can pass for a measurement.
CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
    return enter([&] {
        for (CUevent event : {start, end}) {
            Mark mark = mark_of(event);
            require(mark.stream && !(event->flags & CU_EVENT_DISABLE_TIMING),
                    CUDA_ERROR_INVALID_HANDLE);
            require(mark.is_reached(), CUDA_ERROR_NOT_READY);
        }
        *milliseconds = 1;
    });
}
