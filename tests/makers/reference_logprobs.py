"""Print what transformers gives for the demo's base model: tests/models/smollm2_logprobs.json."""

import json

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "The tide comes in twice a day because",
    "def mean(values):\n    if not values:\n        return 0.0\n    return",
    "<|im_start|>user\nCafé or 茶, in 2024?<|im_end|>\n<|im_start|>assistant\n",
    " ".join(f"Box {i} holds {i * 37 % 101} pears." for i in range(30)) + " Box 3 holds",
]

if __name__ == "__main__":
    model = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    cases = []
    for text in TEXTS:
        tokens = tokenizer.encode(text)
        top = model(torch.tensor([tokens])).logits[0, -1].log_softmax(-1).topk(3)
        pairs = [[i, round(p, 3)] for p, i in zip(*(x.tolist() for x in top), strict=True)]
        cases.append(json.dumps({"text": text, "tokens": tokens, "top": pairs}))
    print("[\n" + ",\n".join(cases) + "\n]")
