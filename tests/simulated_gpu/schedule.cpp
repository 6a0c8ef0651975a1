// The order of a fused call's GEMM items, for tests/test_schedule.py.
#include "core/schedule.h"

#include <algorithm>
#include <array>
#include <vector>

using namespace megamoe;

// Expert 0 is shared if `shared_up_rows` is not zero. Fills a row of `items` for each ticket, and returns their number.
extern "C" int list_items(const int* counts, int num_experts, int hidden, int intermediate, int shared_up_rows,
                          int ring_rows, int num_workers, int (*items)[6], int most_items) {
  std::vector<int> words(TileTable::num_words(num_experts));
  const TileTable table{words.data(), num_experts, shared_up_rows > 0};
  table.build(SoloTeam(), kMaxRows, {}, [&](int expert) { return counts[expert]; });
  const Shape shape{.hidden = hidden, .intermediate = intermediate};
  const auto schedule = Schedule::of(shape, table, ring_rows, num_workers, 2 * intermediate, shared_up_rows);
  for (int ticket = 0; ticket < lesser(schedule.num_items, most_items); ++ticket) {
    const auto [layer, item] = schedule.item(table, ticket);
    std::ranges::copy(std::array{int(layer == Layer::kUp), item.tile.expert, item.tile.first_row, item.tile.num_rows,
                                 item.first_block, item.num_blocks},
                      items[ticket]);
  }
  return schedule.num_items;
}
