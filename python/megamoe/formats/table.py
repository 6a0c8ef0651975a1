"""The token types and the encodings, and how to tell which one some weights are in."""

import torch

from megamoe._runtime.checks import Pair, check_choice, check_pair
from megamoe.formats.block_fp8 import BlockFp8
from megamoe.formats.encoding import A_STORED_PAIR, Encoding
from megamoe.formats.fp8_tokens import Fp8Tokens
from megamoe.formats.mxfp4 import Mxfp4
from megamoe.formats.token_type import TokenType

TOKEN_TYPES: dict[str, TokenType] = {each.name: each for each in (Fp8Tokens(),)}
ENCODINGS: dict[str, Encoding] = {each.name: each for each in (Mxfp4(), BlockFp8())}

DEFAULT_ENCODING = "mxfp4"
DEFAULT_TOKENS = TOKEN_TYPES[ENCODINGS[DEFAULT_ENCODING].token_type]


def encoding_named(name: str) -> Encoding:
    check_choice("encoding", name, list(ENCODINGS))
    return ENCODINGS[name]


def encoding_with_codes(dtype: torch.dtype | None) -> Encoding | None:
    return next((each for each in ENCODINGS.values() if dtype in each.code_dtypes), None)


def stored_encoding(name: str, weights: Pair) -> Encoding:
    """For callers that name none."""
    dtype = check_pair(name, weights, A_STORED_PAIR)[0].dtype
    if encoding := encoding_with_codes(dtype):
        return encoding
    known = (str(code_dtype) for each in ENCODINGS.values() for code_dtype in each.code_dtypes)
    raise TypeError(f"{name} codes has dtype {dtype}; convert it to {' or '.join(known)}")
