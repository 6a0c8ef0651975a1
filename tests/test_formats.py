"""The tables of encodings, and how packed weights say which one they are in."""

import megamoe
import pytest
import torch
from megamoe import _native
from megamoe.formats import packed
from megamoe.formats.mxfp4 import Mxfp4
from megamoe.formats.table import ENCODINGS, TOKEN_TYPES
from safetensors.torch import load, save

CPU = torch.device("cpu")
SHAPE = packed.WeightShape(3, 256, 128, gated=True)


def test_both_sides_have_the_same_rows():
    assert list(ENCODINGS) == list(_native.ENCODINGS) and list(TOKEN_TYPES) == list(_native.TOKEN_TYPES)
    assert [encoding.id for encoding in ENCODINGS.values()] == list(range(len(ENCODINGS)))
    assert len({SHAPE.packed_sizes(name) for name in ENCODINGS}) == len(ENCODINGS)


@pytest.mark.parametrize("name", ENCODINGS)
def test_an_encoding_quantizes_what_it_accepts(name, device, generator):
    encoding, weights = ENCODINGS[name], torch.randn(2, 128, 192, device=device, generator=generator)
    for stored in (encoding.quantize(weights), encoding.random(2, 128, 192, generator)):
        assert encoding.check_stored("stored", stored) == (2, 128, 192) and encoding.validate("stored", stored) == 0
        assert megamoe.encoding_of(megamoe.pack_weights(stored)) == name


@pytest.fixture
def twin(monkeypatch):
    """A further encoding, whose blocks are as large as MXFP4's."""
    encoding = Mxfp4()
    encoding.name, encoding.id = "twin", len(ENCODINGS)
    monkeypatch.setitem(ENCODINGS, "twin", encoding)
    yield SHAPE.zeros(CPU, "twin")
    packed._read_shapes.cache_clear()


def test_blocks_of_one_size_are_told_apart_wherever_they_go(twin):
    plain = SHAPE.zeros(CPU, "mxfp4")
    assert [part.nbytes for part in twin] == [part.nbytes for part in plain]
    for name, (blocks, scales) in (("twin", twin), ("mxfp4", plain)):
        stored = load(save({"blocks": blocks, "scales": scales}))
        for pair in ((stored["blocks"], stored["scales"]), (blocks[1:], scales[1:]), (blocks.to("meta"), scales)):
            assert megamoe.encoding_of(pair) == name


def test_a_layer_refuses_a_state_with_blocks_of_its_size_in_another_encoding(twin):
    with megamoe.get_symm_buffer_for_mega_moe(None, 2, 4, 1, 128, 128, CPU) as buffer:
        state = megamoe.MegaMoE(buffer, encoding="twin").state_dict()
        with pytest.raises(ValueError, match="is twin but the layer's is mxfp4"):
            megamoe.MegaMoE(buffer).load_state_dict(state)


def test_an_encoding_of_a_later_release_is_refused():
    blocks, scales = SHAPE.zeros(CPU)
    later = scales.view(3, 1, *[1] * (len(ENCODINGS) - 1), 2, 128)
    with pytest.raises(ValueError, match=f"as encoding {len(ENCODINGS)}, .*upgrade megamoe"):
        megamoe.encoding_of((blocks, later))
