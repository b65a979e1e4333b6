// The names of errors, and the record of the last fault.
#include "driver.h"

namespace {

struct Error {
    CUresult code;
    const char *name, *text;
};

#define ERROR(name, text) {CUDA_ERROR_##name, "CUDA_ERROR_" #name, text}

const Error errors[] = {
    {CUDA_SUCCESS, "CUDA_SUCCESS", "no error"},
    ERROR(INVALID_VALUE, "invalid argument"),
    ERROR(OUT_OF_MEMORY, "out of memory"),
    ERROR(NOT_INITIALIZED, "initialization error"),
    ERROR(NO_DEVICE, "no CUDA-capable device is detected"),
    ERROR(INVALID_DEVICE, "invalid device ordinal"),
    ERROR(INVALID_CONTEXT, "invalid device context"),
    ERROR(INVALID_PTX, "a PTX JIT compilation failed"),
    ERROR(INVALID_HANDLE, "invalid resource handle"),
    ERROR(ILLEGAL_STATE, "not allowed in the present state"),
    ERROR(NOT_FOUND, "named symbol not found"),
    ERROR(NOT_READY, "device not ready"),
    ERROR(ILLEGAL_ADDRESS, "an illegal memory access was encountered"),
    ERROR(CONTEXT_IS_DESTROYED, "context is destroyed"),
    ERROR(HOST_MEMORY_ALREADY_REGISTERED, "the memory is already registered"),
    ERROR(ILLEGAL_INSTRUCTION, "an illegal instruction was encountered"),
    ERROR(MISALIGNED_ADDRESS, "misaligned address"),
    ERROR(INVALID_ADDRESS_SPACE, "not allowed in this address space"),
    ERROR(INVALID_PC, "invalid program counter"),
    ERROR(LAUNCH_FAILED, "unspecified launch failure"),
    ERROR(NOT_SUPPORTED, "operation not supported"),
    ERROR(STREAM_CAPTURE_UNSUPPORTED, "operation not permitted when stream is capturing"),
    ERROR(STREAM_CAPTURE_INVALIDATED, "an earlier error has spoilt the capture"),
    ERROR(STREAM_CAPTURE_ISOLATION, "a capture would depend on work outside it"),
    ERROR(STREAM_CAPTURE_IMPLICIT, "the legacy stream would depend on a capturing stream"),
    ERROR(CAPTURED_EVENT, "the event was last recorded in a capturing stream"),
    ERROR(STREAM_CAPTURE_WRONG_THREAD, "another thread began the capture"),
};

CUresult describe(CUresult code, const char* Error::* field, const char** answer) {
    *answer = nullptr;
    for (const Error& error : errors) {
        if (error.code == code) *answer = error.*field;
    }
    return *answer ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

}  // namespace

// An error without a message is an ordinary answer, such as "out of memory", and no fault.
void Driver::report(const Fault& fault) {
    if (fault.message.empty()) return;
    last_fault = fault.message;
    fprintf(stderr, "stand-in GPU: %s\n", last_fault.c_str());
}

CUresult cuGetErrorName(CUresult code, const char** name) {
    return describe(code, &Error::name, name);
}

CUresult cuGetErrorString(CUresult code, const char** text) {
    return describe(code, &Error::text, text);
}
