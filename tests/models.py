"""Small transformers models, built from a config."""

import tokenizers
import torch
import transformers

CPU = torch.device("cpu")
TINY = {
    "vocab_size": 96,
    "hidden_size": 256,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "initializer_range": 0.06,  # Large enough for the experts to matter to the output.
}


def build(kind="granitemoe", device=CPU, dtype=torch.bfloat16, **options):
    torch.manual_seed(0)
    if kind in ("qwen3_moe", "deepseek_v4"):
        options = {"moe_intermediate_size": 128} | options
    with device:
        config = transformers.AutoConfig.for_model(kind, **TINY | options)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def save_with_tokenizer(folder):
    words = ["unknown", "The", "sky", "is", *(f"word{number}" for number in range(TINY["vocab_size"] - 4))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "unknown"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "{{ messages[0].content }}"
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template).save_pretrained(folder)
    build(eos_token_id=None).save_pretrained(folder)
    return folder
