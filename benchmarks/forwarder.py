"""The far half of a write over the slow link: a kernel that copies flags from host memory to where their rank polls."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["most_polls"])  # type: ignore[untyped-decorator]
def forward_flags(sent, arrived, used, started, done, most_polls, num_words: tl.constexpr):  # type: ignore[no-untyped-def]
    """Copies each word that is `used` when it changes, from when `started` is not zero until `done` changes.

    It polls for no longer, since polls of host memory delay the start and the end of any kernel by microseconds.
    """
    index = tl.arange(0, num_words)
    is_used, last_done = tl.load(used + index) != 0, tl.load(done, volatile=True)
    polls = 0
    while (polls < most_polls) & (tl.load(started, volatile=True) == 0):
        polls += 1
    last = tl.zeros([num_words], tl.int32)
    while (polls < most_polls) & (tl.load(done, volatile=True) == last_done):
        words = tl.load(sent + index, mask=is_used, other=0, volatile=True)
        tl.store(arrived + index, words, mask=words != last)
        last = words
        polls += 1
