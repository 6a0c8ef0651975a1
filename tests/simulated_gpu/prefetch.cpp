// The addresses that a call prefetches, for tests/test_weight_prefetch.py.
#include "core/weight_prefetch.h"

using megamoe::WeightPrefetch;

// Fills `starts` with where each chunk begins, from the start of `expert`. Returns their number.
extern "C" int list_chunks(const uint8_t* weights, uint32_t bytes, int is_shared, uint32_t num_workers, uint32_t expert,
                           int64_t* starts, uint32_t* chunk_bytes) {
  const auto prefetch = WeightPrefetch::of(weights, bytes, is_shared, true, num_workers);
  const uint8_t* origin = weights + (is_shared ? 0 : size_t(expert) * bytes);
  int count = 0;
  for (uint32_t worker = 0; worker < num_workers; ++worker)
    for (uint32_t i = 0; i < prefetch.num_chunks; ++i)
      starts[count++] = prefetch.first_chunk(expert, worker) + i * prefetch.chunk_stride() - origin;
  *chunk_bytes = WeightPrefetch::kChunkBytes;
  return count;
}
