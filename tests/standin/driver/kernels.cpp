// Modules, their functions, and launches.
#include "driver.h"

namespace {

void load_module(CUmodule* handle, const void* image) {
    auto module = std::make_shared<CUmod_st>();
    module->context = &working_context();
    require(image);
    try {
        module->load(static_cast<const char*>(image), module->context->device, driver.capability);
    } catch (...) {
        module->release_variables();
        throw;
    }
    for (auto& [name, kernel] : module->kernels) {
        int room = device_attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK);
        CUfunc_st function = {module, &kernel, room - static_cast<int>(kernel.shared_size)};
        module->functions[name] = driver.functions.add(std::make_shared<CUfunc_st>(function));
    }
    driver.counts.modules_loaded++;
    *handle = driver.modules.add(module);
}

// Each log is a buffer and its size, which becomes the length of what was written.
void write_log(const std::string& text, CUjit_option buffer_option, CUjit_option size_option,
               unsigned count, CUjit_option* options, void** values) {
    char* buffer = nullptr;
    void** size = nullptr;
    for (unsigned index = 0; index < count; index++) {
        if (options[index] == buffer_option) buffer = static_cast<char*>(values[index]);
        if (options[index] == size_option) size = &values[index];
    }
    if (!buffer || !size || !*size) return;
    snprintf(buffer, static_cast<unsigned>(reinterpret_cast<size_t>(*size)), "%s", text.c_str());
    *size = reinterpret_cast<void*>(strlen(buffer));
}

[[noreturn]] void refuse_launch(const Kernel& kernel, const std::string& problem) {
    throw Fault{CUDA_ERROR_INVALID_VALUE, "launch of " + kernel.name + ": " + problem};
}

void check_shape(const CUfunc_st& function, const LaunchSettings& settings) {
    const Kernel& kernel = *function.kernel;
    const std::array<uint32_t, 3>&grid = settings.grid, &block = settings.block;
    uint32_t dynamic_shared_size = settings.dynamic_shared_size;
    for (int axis = 0; axis < 3; axis++) {
        auto limit = [&](CUdevice_attribute first) -> uint32_t {
            return device_attribute(static_cast<CUdevice_attribute>(first + axis));
        };
        if (grid[axis] == 0 || grid[axis] > limit(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X)) {
            refuse_launch(kernel, format("a grid of (%u,%u,%u)", grid[0], grid[1], grid[2]));
        }
        uint32_t required = kernel.required_threads[axis];
        if (block[axis] == 0 || block[axis] > limit(CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X) ||
            (required && block[axis] != required) ||
            block[0] * block[1] * block[2] > kernel.max_threads) {
            refuse_launch(kernel, format("a block of (%u,%u,%u), where the kernel %s %u threads",
                                         block[0], block[1], block[2],
                                         required ? "requires" : "allows", kernel.max_threads));
        }
    }
    if (dynamic_shared_size > static_cast<uint32_t>(function.max_dynamic_shared_size)) {
        refuse_launch(kernel, format("%u bytes of dynamic shared memory, where %d are allowed",
                                     dynamic_shared_size, function.max_dynamic_shared_size));
    }
}

std::vector<uint8_t> gather_parameters(const Kernel& kernel, void** separate, void** extra) {
    require(!separate || !extra);
    std::vector<uint8_t> bytes(kernel.parameter_size);
    if (separate) {
        for (auto [offset, size] : kernel.parameters) memcpy(&bytes[offset], *separate++, size);
        return bytes;
    }
    const uint8_t* buffer = nullptr;
    size_t size = 0;
    for (; extra && extra[0] != CU_LAUNCH_PARAM_END; extra += 2) {
        if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER) buffer = static_cast<uint8_t*>(extra[1]);
        if (extra[0] == CU_LAUNCH_PARAM_BUFFER_SIZE) size = *static_cast<size_t*>(extra[1]);
    }
    if (size != bytes.size() || (size && !buffer)) {
        refuse_launch(kernel, format("%zu bytes of parameters, where the kernel takes %zu", size,
                                     bytes.size()));
    }
    return {buffer, buffer + size};
}

}  // namespace

bool KernelTask::operator()(int64_t& budget) {
    if (!module->is_loaded) {
        throw Fault{CUDA_ERROR_LAUNCH_FAILED,
                    "kernel " + kernel->name + " runs after its module was unloaded"};
    }
    if (!launch) {
        driver.counts.kernels_run++;
        launch = std::make_shared<Launch>(*kernel, std::move(settings), driver.runs_backwards);
    }
    return launch->advance(budget);
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    return cuModuleLoadDataEx(module, image, 0, nullptr, nullptr);
}

CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned count,
                            CUjit_option* options, void** values) {
    return enter([&] {
        Fault fault = {CUDA_SUCCESS};
        try {
            load_module(module, image);
        } catch (const Fault& caught) {
            fault = caught;
        }
        write_log("", CU_JIT_INFO_LOG_BUFFER, CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES, count, options,
                  values);
        write_log(fault.message, CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES, count,
                  options, values);
        if (fault.code) throw fault;
    });
}

CUresult cuModuleUnload(CUmodule handle) {
    return enter([&] {
        current_context();
        auto module = driver.modules.get(handle);
        driver.modules.remove(handle);
        drain(*module->context);
        for (auto& [name, function] : module->functions) driver.functions.remove(function);
        module->release_variables();
        module->is_loaded = false;
    });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule handle, const char* name) {
    return enter([&] {
        working_context();
        auto module = driver.modules.get(handle);
        require(module->functions.count(name), CUDA_ERROR_NOT_FOUND);
        *function = module->functions[name];
    });
}

CUresult cuModuleGetGlobal(CUdeviceptr* address, size_t* size, CUmodule handle, const char* name) {
    return enter([&] {
        working_context();
        auto module = driver.modules.get(handle);
        require(module->variables.count(name), CUDA_ERROR_NOT_FOUND);
        if (address) *address = module->variables[name]->base;
        if (size) *size = module->variables[name]->size;
    });
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction handle) {
    return enter([&] {
        auto function = driver.functions.get(handle);
        const Kernel& kernel = *function->kernel;
        *value = [&]() -> int {
            switch (attribute) {
                case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return kernel.max_threads;
                case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: return kernel.shared_size;
                case CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES: return kernel.local_size;
                case CU_FUNC_ATTRIBUTE_NUM_REGS: return 32;  // only `ptxas` knows
                case CU_FUNC_ATTRIBUTE_PTX_VERSION:
                case CU_FUNC_ATTRIBUTE_BINARY_VERSION: return driver.capability;
                case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES:
                    return function->max_dynamic_shared_size;
                default: return 0;
            }
        }();
    });
}

CUresult cuFuncSetAttribute(CUfunction handle, CUfunction_attribute attribute, int value) {
    return enter([&] {
        auto function = driver.functions.get(handle);
        if (attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) return;
        int room = device_attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
        require(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
        require(value >= 0 && value <= room - static_cast<int>(function->kernel->shared_size));
        function->max_dynamic_shared_size = value;
    });
}

// PyCUDA calls this before a launch, and then gives the shape again.
CUresult cuFuncSetBlockShape(CUfunction function, int, int, int) {
    return enter([&] { driver.functions.get(function); });
}

CUresult cuLaunchKernel(CUfunction handle, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_size,
                        CUstream stream_handle, void** parameters, void** extra) {
    return enter([&] {
        CUctx_st& context = working_context();
        auto function = driver.functions.get(handle);
        auto module = function->module.lock();
        auto stream = find_stream(stream_handle);
        require(module->context == &context && stream->context == &context,
                CUDA_ERROR_INVALID_HANDLE);
        LaunchSettings settings = {{grid_x, grid_y, grid_z},
                                   {block_x, block_y, block_z},
                                   shared_size,
                                   context.device,
                                   gather_parameters(*function->kernel, parameters, extra)};
        check_shape(*function, settings);
        driver.counts.launches += !stream->capture;
        submit(*stream, KernelTask{module, function->kernel, std::move(settings)});
    });
}
