#include <cassert>

#include "kernels/runtime.h"

int main() {
  using megamoe::kernels::DeviceGuard;
  {
    const DeviceGuard guard(5);
    assert(*current_context == 5);
  }
  assert(!current_context && gpus_with_context == std::set{5});

  cudaSetDevice(3);
  {
    const DeviceGuard guard(5);
    assert(*current_context == 5);
  }
  assert(*current_context == 3 && !gpus_with_context.contains(0));
}
