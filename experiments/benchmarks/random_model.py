"""Saves random weights in the shape of Llama 3.2 1B, with a small model's tokenizer. Arguments: a folder, a seed."""

import sys

import torch
from timing import MODEL, ON_GPU
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

SHAPE = {"vocab_size": 128_256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8}

if __name__ == "__main__":
    folder, tokenizer = sys.argv[1], AutoTokenizer.from_pretrained(MODEL)
    ends = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    config = LlamaConfig(**SHAPE, **HEADS, **ends, tie_word_embeddings=True, max_position_embeddings=8192)
    torch.manual_seed(int(sys.argv[2]))
    with torch.device("cuda" if ON_GPU else "cpu"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
