// Warpgroup matrix instructions, and the register hand-over that makes room for them.
#pragma once

#include "core/portable.h"

namespace megamoe::ptx {

template <int kRegisters>
MEGAMOE_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
MEGAMOE_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

MEGAMOE_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
MEGAMOE_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kStillPending>
MEGAMOE_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillPending) : "memory");
}

// Describes a tile of 128-byte rows under the 128-byte swizzle, from `offset` bytes on.
// The tile is aligned to 1024 bytes, and the offset leads into a row that is too.
MEGAMOE_DEVICE uint64_t swizzled_descriptor(uint32_t tile, uint32_t offset) {
  return uint64_t(1 << 30 | 1024 >> 4) << 32 | (((tile & 0x3FFFF) >> 4) + (offset >> 4));
}

// The same for a tile that has a row for each value of K. Its next 64 columns are a tile `pitch` bytes further on.
MEGAMOE_DEVICE uint64_t transposed_descriptor(uint32_t tile, uint32_t offset, uint32_t pitch) {
  return swizzled_descriptor(tile, offset + (pitch << 16));
}

// sums[64 x kWidth] += a[64 x K] * b[kWidth x K], with a in registers. K is 32 bytes of E4M3 or BF16.
// Unless `adds`, it is = for +=.
template <class Code, int kWidth>
MEGAMOE_DEVICE void wgmma(float (&sums)[kWidth / 2], const uint32_t (&a)[4], uint64_t b, bool adds = true);

// The same in E4M3 with a in shared memory, for half of a wide tile.
template <int kWidth>
MEGAMOE_DEVICE void wgmma(float (&sums)[kWidth / 2], uint64_t a, uint64_t b, bool adds);

// Inline PTX must spell out each operand, so every width extends the lists of the one before.
// clang-format off
#define MEGAMOE_FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define MEGAMOE_EIGHT(i) MEGAMOE_FOUR(i), MEGAMOE_FOUR(i + 4)
#define MEGAMOE_TYPES_Fp8 "k32.f32.e4m3.e4m3"
#define MEGAMOE_TYPES_Bf16 "k16.f32.bf16.bf16"
#define MEGAMOE_OPTIONS_Fp8 ", p, 1, 1;}"
#define MEGAMOE_OPTIONS_Bf16 ", p, 1, 1, 0;}"
#define MEGAMOE_TEXT(code, width, inputs, adds)                                                               \
  "{.reg .pred p; setp.ne.b32 p, " adds ", 0; wgmma.mma_async.sync.aligned.m64n" #width MEGAMOE_TYPES_##code  \
  " {" MEGAMOE_NAMES_##width "}," inputs MEGAMOE_OPTIONS_##code
#define MEGAMOE_TYPED_WGMMA(code, width, inputs, flag)                                                        \
  template <> MEGAMOE_DEVICE void wgmma<code, width>(                                                         \
      float (&sums)[width / 2], const uint32_t (&a)[4], uint64_t b, bool adds) {                              \
    asm volatile(MEGAMOE_TEXT(code, width, inputs, flag) : MEGAMOE_SUMS_##width                               \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(adds)));                       \
  }
#define MEGAMOE_WGMMA(width, inputs, flag)                                                                    \
  MEGAMOE_TYPED_WGMMA(Fp8, width, inputs, flag) MEGAMOE_TYPED_WGMMA(Bf16, width, inputs, flag)
#define MEGAMOE_SHARED_WGMMA(width, inputs, flag)                                                             \
  template <>                                                                                                 \
  MEGAMOE_DEVICE void wgmma<width>(float (&sums)[width / 2], uint64_t a, uint64_t b, bool adds) {             \
    asm volatile(MEGAMOE_TEXT(Fp8, width, inputs, flag) : MEGAMOE_SUMS_##width                                \
                 : "l"(a), "l"(b), "r"(int(adds)));                                                           \
  }
#define MEGAMOE_SHARED_BF16_WGMMA(name, width, inputs, transposes)                                            \
  MEGAMOE_DEVICE void name(float (&sums)[width / 2], uint64_t a, uint64_t b) {                                \
    asm volatile("{.reg .pred p; setp.eq.b32 p, 0, 0; wgmma.mma_async.sync.aligned.m64n" #width               \
                 MEGAMOE_TYPES_Bf16 " {" MEGAMOE_NAMES_##width "}," inputs ", p, 1, 1, " transposes ";}"      \
                 : MEGAMOE_SUMS_##width : "l"(a), "l"(b));                                                    \
  }

#define MEGAMOE_NAMES_8 "%0,%1,%2,%3"
#define MEGAMOE_NAMES_16 MEGAMOE_NAMES_8 ",%4,%5,%6,%7"
#define MEGAMOE_NAMES_32 MEGAMOE_NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define MEGAMOE_NAMES_48 MEGAMOE_NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define MEGAMOE_NAMES_64 MEGAMOE_NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define MEGAMOE_NAMES_80 MEGAMOE_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define MEGAMOE_NAMES_96 MEGAMOE_NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define MEGAMOE_NAMES_112 MEGAMOE_NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define MEGAMOE_NAMES_128 MEGAMOE_NAMES_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define MEGAMOE_NAMES_144 MEGAMOE_NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define MEGAMOE_NAMES_160 MEGAMOE_NAMES_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define MEGAMOE_NAMES_176 MEGAMOE_NAMES_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define MEGAMOE_NAMES_192 MEGAMOE_NAMES_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define MEGAMOE_NAMES_208 MEGAMOE_NAMES_192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define MEGAMOE_NAMES_224 MEGAMOE_NAMES_208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define MEGAMOE_NAMES_240 MEGAMOE_NAMES_224 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define MEGAMOE_NAMES_256 MEGAMOE_NAMES_240 ",%120,%121,%122,%123,%124,%125,%126,%127"

#define MEGAMOE_SUMS_8 MEGAMOE_FOUR(0)
#define MEGAMOE_SUMS_16 MEGAMOE_SUMS_8, MEGAMOE_FOUR(4)
#define MEGAMOE_SUMS_32 MEGAMOE_SUMS_16, MEGAMOE_EIGHT(8)
#define MEGAMOE_SUMS_48 MEGAMOE_SUMS_32, MEGAMOE_EIGHT(16)
#define MEGAMOE_SUMS_64 MEGAMOE_SUMS_48, MEGAMOE_EIGHT(24)
#define MEGAMOE_SUMS_80 MEGAMOE_SUMS_64, MEGAMOE_EIGHT(32)
#define MEGAMOE_SUMS_96 MEGAMOE_SUMS_80, MEGAMOE_EIGHT(40)
#define MEGAMOE_SUMS_112 MEGAMOE_SUMS_96, MEGAMOE_EIGHT(48)
#define MEGAMOE_SUMS_128 MEGAMOE_SUMS_112, MEGAMOE_EIGHT(56)
#define MEGAMOE_SUMS_144 MEGAMOE_SUMS_128, MEGAMOE_EIGHT(64)
#define MEGAMOE_SUMS_160 MEGAMOE_SUMS_144, MEGAMOE_EIGHT(72)
#define MEGAMOE_SUMS_176 MEGAMOE_SUMS_160, MEGAMOE_EIGHT(80)
#define MEGAMOE_SUMS_192 MEGAMOE_SUMS_176, MEGAMOE_EIGHT(88)
#define MEGAMOE_SUMS_208 MEGAMOE_SUMS_192, MEGAMOE_EIGHT(96)
#define MEGAMOE_SUMS_224 MEGAMOE_SUMS_208, MEGAMOE_EIGHT(104)
#define MEGAMOE_SUMS_240 MEGAMOE_SUMS_224, MEGAMOE_EIGHT(112)
#define MEGAMOE_SUMS_256 MEGAMOE_SUMS_240, MEGAMOE_EIGHT(120)

MEGAMOE_WGMMA(8, "{%4,%5,%6,%7}, %8", "%9")
MEGAMOE_WGMMA(16, "{%8,%9,%10,%11}, %12", "%13")
MEGAMOE_WGMMA(32, "{%16,%17,%18,%19}, %20", "%21")
MEGAMOE_WGMMA(48, "{%24,%25,%26,%27}, %28", "%29")
MEGAMOE_WGMMA(64, "{%32,%33,%34,%35}, %36", "%37")
MEGAMOE_WGMMA(80, "{%40,%41,%42,%43}, %44", "%45")
MEGAMOE_WGMMA(96, "{%48,%49,%50,%51}, %52", "%53")
MEGAMOE_WGMMA(112, "{%56,%57,%58,%59}, %60", "%61")
MEGAMOE_WGMMA(128, "{%64,%65,%66,%67}, %68", "%69")
MEGAMOE_WGMMA(144, "{%72,%73,%74,%75}, %76", "%77")
MEGAMOE_WGMMA(160, "{%80,%81,%82,%83}, %84", "%85")
MEGAMOE_WGMMA(176, "{%88,%89,%90,%91}, %92", "%93")
MEGAMOE_WGMMA(192, "{%96,%97,%98,%99}, %100", "%101")
MEGAMOE_WGMMA(208, "{%104,%105,%106,%107}, %108", "%109")
MEGAMOE_WGMMA(224, "{%112,%113,%114,%115}, %116", "%117")
MEGAMOE_WGMMA(240, "{%120,%121,%122,%123}, %124", "%125")
MEGAMOE_WGMMA(256, "{%128,%129,%130,%131}, %132", "%133")

#define MEGAMOE_NAMES_72 MEGAMOE_NAMES_64 ",%32,%33,%34,%35"
#define MEGAMOE_NAMES_88 MEGAMOE_NAMES_80 ",%40,%41,%42,%43"
#define MEGAMOE_NAMES_104 MEGAMOE_NAMES_96 ",%48,%49,%50,%51"
#define MEGAMOE_NAMES_120 MEGAMOE_NAMES_112 ",%56,%57,%58,%59"
#define MEGAMOE_SUMS_72 MEGAMOE_SUMS_64, MEGAMOE_FOUR(32)
#define MEGAMOE_SUMS_88 MEGAMOE_SUMS_80, MEGAMOE_FOUR(40)
#define MEGAMOE_SUMS_104 MEGAMOE_SUMS_96, MEGAMOE_FOUR(48)
#define MEGAMOE_SUMS_120 MEGAMOE_SUMS_112, MEGAMOE_FOUR(56)

MEGAMOE_SHARED_WGMMA(72, "%36, %37", "%38")
MEGAMOE_SHARED_WGMMA(80, "%40, %41", "%42")
MEGAMOE_SHARED_WGMMA(88, "%44, %45", "%46")
MEGAMOE_SHARED_WGMMA(96, "%48, %49", "%50")
MEGAMOE_SHARED_WGMMA(104, "%52, %53", "%54")
MEGAMOE_SHARED_WGMMA(112, "%56, %57", "%58")
MEGAMOE_SHARED_WGMMA(120, "%60, %61", "%62")
MEGAMOE_SHARED_WGMMA(128, "%64, %65", "%66")

// sums += a * b in BF16, with both in shared memory. The last takes transposed descriptors.
MEGAMOE_SHARED_BF16_WGMMA(wgmma_bf16, 128, "%64, %65", "0, 0")
MEGAMOE_SHARED_BF16_WGMMA(wgmma_bf16, 192, "%96, %97", "0, 0")
MEGAMOE_SHARED_BF16_WGMMA(wgmma_transposed, 256, "%128, %129", "1, 1")
// clang-format on

}  // namespace megamoe::ptx
