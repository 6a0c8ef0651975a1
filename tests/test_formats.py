"""The tables of encodings, and how packed weights say which one they are in."""

import megamoe
import pytest
import torch
from megamoe import _native
from megamoe.formats import packed
from megamoe.formats.table import ENCODING_OF_LAYOUT, ENCODINGS, TOKEN_TYPES
from safetensors.torch import load, save

CPU = torch.device("cpu")
SHAPE = packed.WeightShape(3, 256, 128, gated=True)


def test_both_sides_have_the_same_rows():
    layouts = [*ENCODING_OF_LAYOUT, "transposed_bf16"]
    assert layouts == list(_native.ENCODINGS) and list(TOKEN_TYPES) == list(_native.TOKEN_TYPES)
    assert [facts.id for facts in _native.ENCODINGS.values()] == list(range(len(layouts)))
    assert len({SHAPE.packed_sizes(name) for name in ENCODINGS}) == len(ENCODINGS)


@pytest.mark.parametrize("name", ENCODINGS)
def test_an_encoding_quantizes_what_it_accepts(name, device, generator):
    encoding, weights = ENCODINGS[name], torch.randn(2, 128, 192, device=device, generator=generator)
    for stored in (encoding.quantize(weights), encoding.random(2, 128, 192, generator)):
        assert encoding.check_stored("stored", stored) == (2, 128, 192)
        assert megamoe.validate_weights(stored, name) == 0
        assert megamoe.encoding_of(megamoe.pack_weights(stored, encoding=name)) == name


def test_blocks_of_one_size_are_told_apart_wherever_they_go():
    twins = {name: SHAPE.zeros(CPU, name) for name in ("int4", "nvfp4")}
    assert [part.nbytes for part in twins["int4"]] == [part.nbytes for part in twins["nvfp4"]]
    for name, (blocks, scales) in twins.items():
        stored = load(save({"blocks": blocks, "scales": scales}))
        for pair in ((stored["blocks"], stored["scales"]), (blocks[1:], scales[1:]), (blocks.to("meta"), scales)):
            assert megamoe.encoding_of(pair) == name


def test_a_layer_refuses_a_state_with_blocks_of_its_size_in_another_encoding():
    with megamoe.get_symm_buffer_for_mega_moe(None, 2, 4, 1, 128, 128, CPU, token_dtype=torch.bfloat16) as buffer:
        state = megamoe.MegaMoE(buffer, encoding="nvfp4").state_dict()
        with pytest.raises(ValueError, match="is nvfp4 but the layer's is int4"):
            megamoe.MegaMoE(buffer, encoding="int4").load_state_dict(state)


def test_an_encoding_of_a_later_release_is_refused():
    blocks, scales = SHAPE.zeros(CPU)
    later = scales.view(3, 1, *[1] * (len(ENCODING_OF_LAYOUT) - 1), 2, 128)
    with pytest.raises(ValueError, match=f"as encoding {len(ENCODING_OF_LAYOUT)}, .*upgrade megamoe"):
        megamoe.encoding_of((blocks, later))
