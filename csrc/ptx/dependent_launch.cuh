// Programmatic dependent launch: a kernel that allows it may start before the last one in its stream has ended.
#pragma once

#include "core/portable.h"

namespace megamoe::ptx {

MEGAMOE_DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }

// Until that kernel has ended, and what it wrote can be read.
MEGAMOE_DEVICE void await_last_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

}  // namespace megamoe::ptx
