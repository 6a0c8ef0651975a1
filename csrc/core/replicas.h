// Logical expert ids to physical ones, where an expert may have several replicas.
#pragma once

#include "core/portable.h"

namespace megamoe {

// An offset for each logical expert and one for the end, and then the physical ids, sorted by logical expert.
struct ReplicaTable {
  const int* words;
  int num_logical;
  int num_physical;

  // Successive turns go round an expert's replicas. An id that names no expert, or a damaged table, gives -1.
  MEGAMOE_INLINE int pick(int64_t logical, uint32_t turn) const {
    if (uint64_t(logical) >= uint64_t(num_logical)) return -1;
    const uint32_t first = words[logical], end = words[logical + 1];
    if (first >= end || end > uint32_t(num_physical)) return -1;
    return words[num_logical + 1 + first + turn % (end - first)];
  }
};

}  // namespace megamoe
