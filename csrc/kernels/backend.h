// The GPU back ends. This header needs no CUDA, so the bindings compile without it.
#pragma once

#include <memory>

#include "backend/interface.h"

namespace megamoe::kernels {

// Queues its operations on `stream`, a cudaStream_t of `device`. The first use of a device loads all kernels.
std::unique_ptr<Backend> make_backend(int device, uintptr_t stream, bool portable, int shared_bytes_limit);

}  // namespace megamoe::kernels
