// For an operand whose K runs across the rows of shared memory.
#pragma once

#include "core/portable.h"

namespace megamoe::ptx {

// As load_matrices in copy.cuh, with each of the four matrices transposed.
MEGAMOE_DEVICE void load_transposed_matrices(uint32_t address, uint32_t (&words)[4]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address)
               : "memory");
}

}  // namespace megamoe::ptx
