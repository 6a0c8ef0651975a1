"""The loader works on bands of rows. Its result is that of whole matrices, also where the last band is short."""

import megamoe
import pytest
import torch
from megamoe._runtime.checks import parts_of
from megamoe.checkpoint import Checkpoint, CheckpointError, schemes
from megamoe.formats.table import ENCODINGS
from safetensors.torch import save_file
from writers import edit_config

HIDDEN, INTERMEDIATE, GROUP = 1088, 320, 64
LAYER = "layers.0.ffn"
SHAPES = {"w1": (INTERMEDIATE, HIDDEN), "w3": (INTERMEDIATE, HIDDEN), "w2": (HIDDEN, INTERMEDIATE)}


def save(folder, matrices):
    """Of one expert: each stem's tensors by suffix."""
    tensors = {
        f"{LAYER}.experts.0.{stem}.{suffix}": part for stem, parts in matrices.items() for suffix, part in parts.items()
    }
    save_file(tensors, folder / "model.safetensors")


def assert_reads_as(folder, device, stored, encoding, **options):
    read = Checkpoint(folder).read_experts(LAYER, [0], device, **options)
    up, down = (tuple(part.to(device)[None] for part in each) for each in stored)
    for got, expected in zip(read, megamoe.transform_weights_for_mega_moe(up, down, encoding=encoding), strict=False):
        assert all(map(torch.equal, parts_of(got), parts_of(expected)))


def joined(stored):
    return tuple(map(torch.cat, zip(stored["w1"], stored["w3"], strict=True))), stored["w2"]


def save_integers(folder, method, edit=lambda matrices: None):
    def words(*shape):
        return torch.randint(-(2**31), 2**31, shape).int()

    matrices = {
        stem: {
            "qweight": words(k, rows // 8) if method == "awq" else words(k // 8, rows),
            "scales": torch.randn(k // GROUP, rows).half(),
            "qzeros": words(k // GROUP, rows // 8),
        }
        for stem, (rows, k) in SHAPES.items()
    }
    edit(matrices)
    save(folder, matrices)
    config = {"quant_method": method, "bits": 4, "group_size": GROUP}
    edit_config(
        folder,
        quantization_config=config | ({"sym": False, "checkpoint_format": "gptq_v2"} if method == "gptq" else {}),
    )
    return matrices


@pytest.mark.parametrize(
    ("method", "scheme"), [("awq", schemes.Awq(GROUP, False)), ("gptq", schemes.Gptq(GROUP, False, 0))]
)
def test_transposed_integers(tmp_path, device, method, scheme):
    stored = {
        stem: scheme.stored(dict(zip(("codes", "scales", "zero points"), parts.values(), strict=True)), *SHAPES[stem])
        for stem, parts in save_integers(tmp_path, method).items()
    }
    assert_reads_as(tmp_path, device, joined(stored), "int4")


def test_an_error_in_a_later_band_says_where(tmp_path):
    save_integers(tmp_path, "gptq", lambda matrices: matrices["w2"]["scales"][3, 1030].fill_(torch.nan))
    with pytest.raises(
        CheckpointError, match=r"w2.scales in .*, counting from row 1024, has the scale nan .* \[6, 3\]"
    ):
        Checkpoint(tmp_path).read_experts(LAYER, [0], "cpu")


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_transposed_stack_that_is_rounded(tmp_path, device, encoding):
    """The rows grow, so a factor of the whole matrix would show if a band had its own."""
    shapes = {"gate_up_proj": (2 * INTERMEDIATE, HIDDEN), "down_proj": (HIDDEN, INTERMEDIATE)}
    stacks = {stem: (torch.randn(1, k, n) * torch.linspace(1, 9, n)).half() for stem, (n, k) in shapes.items()}
    save_file({f"{LAYER}.experts.{stem}": stack for stem, stack in stacks.items()}, tmp_path / "model.safetensors")
    stored = [[part[0] for part in ENCODINGS[encoding].quantize(stack.to(device).mT)] for stack in stacks.values()]
    assert_reads_as(tmp_path, device, stored, encoding, quantize=encoding)


@pytest.mark.parametrize(("encoding", "block"), [("block_fp8", 128), ("mxfp8", 32), ("mxfp8_bf16", 32)])
def test_a_transposed_stack_with_scales_for_blocks_of_rows(tmp_path, device, encoding, block):
    tensors, stored = {}, []
    for stem, (rows, k) in {"gate_up_proj": (2 * INTERMEDIATE, HIDDEN), "down_proj": (HIDDEN, INTERMEDIATE)}.items():
        codes = torch.randn(rows, k).to(torch.float8_e4m3fn)
        stored.append((codes, 2.0 ** torch.randint(-9, 0, (-(-rows // block), -(-k // block)))))
        for suffix, part in zip(("", "_scale_inv"), stored[-1], strict=True):
            tensors[f"{LAYER}.experts.{stem}{suffix}"] = part.T[None].contiguous()
    save_file(tensors, tmp_path / "model.safetensors")
    edit_config(tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": [block, block]})
    assert_reads_as(tmp_path, device, stored, encoding, quantize=encoding)
