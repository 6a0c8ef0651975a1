"""The checkpoint loader on AWQ and GPTQ experts, which vLLM's own routines round and pack."""

import pytest
from megamoe.checkpoint import CheckpointError
from packers import with_vllms_packers
from writers import assert_loads_as, build


def write(folder, config, zero_point_offset):
    build("qwen2_moe").save_pretrained(folder)
    return with_vllms_packers(folder, config, zero_point_offset)


@pytest.mark.parametrize("group_size", [32, 128, -1])
@pytest.mark.parametrize(
    ("config", "offset"),
    [
        ({"quant_method": "awq", "version": "gemm", "zero_point": True, "modules_to_not_convert": ["mlp.gate"]}, 0),
        ({"quant_method": "gptq", "sym": True}, 1),
        ({"quant_method": "gptq", "sym": False, "checkpoint_format": "gptq"}, 1),
        ({"quant_method": "gptq", "sym": False, "checkpoint_format": "gptq_v2"}, 0),
    ],
)
def test_awq_and_gptq(tmp_path, config, offset, group_size):
    assert_loads_as(tmp_path, write(tmp_path, config | {"group_size": group_size}, offset), "int4")


def test_gptqs_second_format_under_the_firsts_name(tmp_path):
    model = write(tmp_path, {"quant_method": "gptq", "sym": True, "group_size": 128}, zero_point_offset=0)
    with pytest.raises(CheckpointError, match="zero points other than 8"):
        assert_loads_as(tmp_path, model, "int4")
