// The tables of token types and encodings, in the Python module.
#include "bindings/common.h"

namespace megamoe {
namespace {

struct TokenFacts {
  int id, value_bytes;
  int (*position)(int k);

  int staged_position(int row, int k) const {
    const int byte = position(k) * value_bytes;
    return swizzled_chunk(row, byte / kChunkBytes) + byte % kChunkBytes;
  }
};

struct EncodingFacts {
  int id;
  uint32_t block_bytes;
  const char* token_type;
  bool is_in_place, has_groups;
  int max_exponent_offset = 0;  // where scales are folded into the codes
};

template <class Format>
EncodingFacts facts_of(Format) {
  EncodingFacts facts{.id = int(Format::kId),
                      .block_bytes = Format::kBlockBytes,
                      .token_type = Format::Tokens::kName,
                      .is_in_place = Format::kSource == BlockSource::kInPlace,
                      .has_groups = Format::kSource == BlockSource::kPackedWithGroups};
  if constexpr (requires { Format::kMaxExponentOffset; }) facts.max_exponent_offset = Format::kMaxExponentOffset;
  return facts;
}

}  // namespace

void bind_formats(py::module_& m) {
  py::class_<TokenFacts>(m, "TokenFacts")
      .def_readonly("id", &TokenFacts::id)
      .def("staged_position", &TokenFacts::staged_position, "row"_a, "k"_a);
  py::class_<EncodingFacts>(m, "EncodingFacts")
      .def_readonly("id", &EncodingFacts::id)
      .def_readonly("block_bytes", &EncodingFacts::block_bytes)
      .def_readonly("token_type", &EncodingFacts::token_type)
      .def_readonly("is_in_place", &EncodingFacts::is_in_place)
      .def_readonly("has_groups", &EncodingFacts::has_groups)
      .def_readonly("max_exponent_offset", &EncodingFacts::max_exponent_offset);

  py::dict token_types, encodings;
  for_each_token_type([&]<class Tokens>(Tokens) {
    token_types[Tokens::kName] = TokenFacts{int(Tokens::kId), sizeof(typename Tokens::Code), Tokens::position};
  });
  std::apply([&](auto... each) { ((encodings[each.kName] = facts_of(each)), ...); }, WeightFormats());
  m.attr("TOKEN_TYPES") = token_types;
  m.attr("ENCODINGS") = encodings;
}

}  // namespace megamoe
