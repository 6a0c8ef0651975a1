"""The token types and the encodings, and how to tell which one some weights are in."""

import torch

from megamoe._runtime.checks import check_choice, check_pair
from megamoe.formats.bf16 import PlainBf16
from megamoe.formats.bf16_tokens import Bf16Tokens
from megamoe.formats.block_fp8 import BlockFp8
from megamoe.formats.encoding import A_STORED_PAIR, Encoding
from megamoe.formats.fp8_tokens import Fp8Tokens
from megamoe.formats.int4 import Int4
from megamoe.formats.mxfp4 import Mxfp4, Mxfp4Bf16
from megamoe.formats.mxfp8 import Mxfp8, Mxfp8Bf16
from megamoe.formats.nvfp4 import Nvfp4
from megamoe.formats.packing import Packing
from megamoe.formats.row_fp8 import RowFp8, RowFp8Bf16
from megamoe.formats.token_type import TokenType

DEFAULT_TOKENS = Fp8Tokens()
TOKEN_TYPES: dict[str, TokenType] = {each.name: each for each in (DEFAULT_TOKENS, Bf16Tokens())}
ENCODINGS: dict[str, Encoding] = {
    each.name: each
    for each in (
        Mxfp4(),
        BlockFp8(),
        RowFp8(),
        Mxfp8(),
        Mxfp4Bf16(),
        PlainBf16(),
        Int4(),
        Nvfp4(),
        Mxfp8Bf16(),
        RowFp8Bf16(),
    )
}
ENCODING_OF_LAYOUT = {layout: each for each in ENCODINGS.values() for layout in (each.name, *each.other_layouts)}

DEFAULT_ENCODING = "mxfp4"
_UNNAMED = ENCODINGS["mxfp4"], ENCODINGS["block_fp8"]  # what weights are taken for if their caller names no encoding
_BY_DTYPE = {each.dtype: each for each in TOKEN_TYPES.values()}
_OR_NAME_IT = (
    f"for {' or '.join(repr(name) for name, each in ENCODINGS.items() if each not in _UNNAMED)}, pass encoding"
)


def token_type_of(dtype: torch.dtype) -> TokenType:
    check_choice("token_dtype", dtype, list(_BY_DTYPE))
    return _BY_DTYPE[dtype]


def tokens_for(packing: Packing) -> TokenType:
    return TOKEN_TYPES[packing.facts.token_type]


def widest_tokens(*encodings: str) -> TokenType:
    """What a buffer needs to serve all of these."""
    return max(
        (tokens_for(encoding_named(name).first_packing) for name in encodings), key=lambda each: each.dtype.itemsize
    )


def encoding_named(name: str, argument: str = "encoding") -> Encoding:
    check_choice(argument, name, list(ENCODINGS))
    return ENCODINGS[name]


def encoding_with_codes(dtype: torch.dtype | None) -> Encoding | None:
    return next((each for each in _UNNAMED if dtype in each.code_dtypes), None)


def stored_encoding(name: str, weights: object, encoding: str | None = None) -> Encoding:
    """The one that is named, or else the one of the two that need no name."""
    if encoding is not None:
        return encoding_named(encoding)
    codes, scales = check_pair(name, weights, f"{A_STORED_PAIR}, or {_OR_NAME_IT}")
    if (found := encoding_with_codes(codes.dtype)) is None:
        known = (str(code_dtype) for each in _UNNAMED for code_dtype in each.code_dtypes)
        raise TypeError(f"{name} codes has dtype {codes.dtype}; convert it to {' or '.join(known)}")
    if scales.dtype not in found.scale_dtypes:
        raise TypeError(
            f"{name} scales has dtype {scales.dtype}; convert it to {' or '.join(map(str, found.scale_dtypes))}, "
            f"or {_OR_NAME_IT}"
        )
    return found


def say_how_it_was_read(error: ValueError, read_as: Encoding) -> ValueError:
    """For a caller who named no encoding."""
    return ValueError(f"{error}. It was read as {read_as.title}; {_OR_NAME_IT}")
