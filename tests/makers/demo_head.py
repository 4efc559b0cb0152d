"""Train the MTP head that `pyllmtp demo` attaches to SmolLM2-135M-Instruct.

    pip install torch transformers gguf
    python tests/makers/demo_head.py pyllmtp/models/demo_head.gguf --work /tmp/demo-head

The model writes its own training conversations, and the head learns the model's distribution
over them. Finished batches are kept in --work, so a second run only trains.
"""

import argparse
import copy
import random
import time
from pathlib import Path

import gguf
import torch
from torch import nn
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache
from transformers.models.llama import modeling_llama as llama

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
FFN_WIDTH = 2048  # the widest that stays under 6 MB as Q8_0
ROWS, LENGTH, SOFT_LABELS = 128, 256, 8

# A request opens like this, with a random word for a topic, and the model finishes it.
OPENERS = [
    "", "", "", "What", "How", "Why", "Can you", "I'm", "I need help with", "Hi",
    "What is {}", "What are the", "Explain {}", "Explain how {}", "Describe the {}",
    "Tell me about {}", "How does {}", "How do I {}", "Why is {}", "Compare {} and",
    "Give me tips on {}", "List five {}", "Write a short story about {}", "Write a poem about {}",
    "Write an email about {}", "Write a paragraph on {}", "What is the history of {}",
    "Summarize this text: The {}", "Rewrite this sentence: The {}", "Solve this problem: A {}",
    "Write a Python function that", "Write a Python function to {}", "Write a Python class for {}",
    "Write a Python script that {}", "Write a JavaScript function that", "Write a C++ program to",
    "Write a SQL query to", "Fix this code:\n```python\ndef {}", "Implement a {}",
]  # fmt: skip


def openings(tokenizer, rng):
    words = [w for w in map(tokenizer.decode, range(1500, 30_000)) if w[0] == " " and len(w) > 5]
    for _ in range(ROWS):
        request = rng.choice(OPENERS).format(rng.choice(words).strip())
        if rng.random() < 0.1:  # plain prose or code, outside the chat format
            yield tokenizer.encode(rng.choice(["The", "In", "def", "import"]) + rng.choice(words))
            continue
        turn = tokenizer.apply_chat_template([{"role": "user", "content": request}], tokenize=False)
        yield tokenizer.encode(turn.removesuffix("<|im_end|>\n"))


@torch.inference_mode()
def write_batch(model, tokenizer, seed):
    """ROWS conversations, with the model's hidden row and likeliest tokens at each position."""
    torch.manual_seed(seed)
    tokens = torch.full((ROWS, LENGTH + 1), -1)
    for row, opening in zip(tokens, openings(tokenizer, random.Random(seed)), strict=True):
        row[: len(opening)] = torch.tensor(opening)
    temperature = torch.linspace(0.3, 0.9, ROWS)[:, None]
    cache = StaticCache(model.config, max_cache_len=LENGTH)
    hidden, likely, chances = [], [], []
    for i in range(LENGTH):
        state = model.model(tokens[:, i : i + 1], past_key_values=cache).last_hidden_state[:, 0]
        logits, ids = model.lm_head(state).topk(24)
        drawn = ids.gather(1, (logits.float() / temperature).softmax(-1).multinomial(1))[:, 0]
        tokens[:, i + 1] = tokens[:, i + 1].where(tokens[:, i + 1] >= 0, drawn)
        hidden.append(state)
        likely.append(ids[:, :SOFT_LABELS].int())
        chances.append((logits[:, :SOFT_LABELS].float() / 0.7).softmax(-1))
    return [tokens[:, :-1], *(torch.stack(x, 1) for x in (hidden, likely, chances))]


def attend_by_group(module, query, key, value, attention_mask, scaling, **_):
    """One decoding step that reads each cache head once, where transformers copies it thrice."""
    filled = int(module.steps % LENGTH) + 1
    module.steps += 1
    grouped = query.reshape(len(query), key.shape[1], -1, query.shape[-1])
    out = functional.scaled_dot_product_attention(
        grouped, key[:, :, :filled], value[:, :, :filled], scale=scaling
    )
    return out.reshape(len(query), 1, -1, query.shape[-1]), None


def training_data(model, tokenizer, work, batches):
    llama.ALL_ATTENTION_FUNCTIONS["grouped"] = attend_by_group
    model.config._attn_implementation = "grouped"
    for layer in model.model.layers:
        layer.self_attn.steps = 0
    work.mkdir(parents=True, exist_ok=True)
    paths = [work / f"batch-{seed}.pt" for seed in range(batches)]
    for seed, path in enumerate(paths):
        if not path.exists():
            torch.save(write_batch(model, tokenizer, seed), path)
            print(f"{time.strftime('%X')} wrote batch {seed + 1} of {batches}", flush=True)
    return [torch.cat(part) for part in zip(*map(torch.load, paths), strict=True)]


class Head(nn.Module):
    """llama.cpp's glm4moe MTP block: (token p, hidden row p - 1) gives hidden row p."""

    def __init__(self, model):
        super().__init__()
        config = copy.deepcopy(model.config)
        config.intermediate_size = FFN_WIDTH
        config._attn_implementation = "sdpa"
        width = config.hidden_size
        self.enorm, self.hnorm, self.norm = (
            llama.LlamaRMSNorm(width, config.rms_norm_eps) for _ in range(3)
        )
        self.norm.weight.data.copy_(model.model.norm.weight)
        self.eh_proj = nn.Linear(2 * width, width, bias=False)
        self.block = llama.LlamaDecoderLayer(config, 0)
        self.rotary = llama.LlamaRotaryEmbedding(config)

    def forward(self, embeddings, hidden):
        x = self.eh_proj(torch.cat([self.enorm(embeddings), self.hnorm(hidden)], -1))
        rotation = self.rotary(x, torch.arange(x.shape[1])[None])
        return self.norm(self.block(x.float(), position_embeddings=rotation))


def loss_and_hits(head, table, frequent, tokens, hidden, likely, chances):
    given = hidden[:, :-1].float()
    if head.training:  # later draft steps see the head's own, inexact rows
        given = given + 0.25 * given.std() * torch.rand(*given.shape[:2], 1) * torch.randn_like(
            given
        )
    # A softmax over the frequent tokens and this batch's own is a sixth of the work.
    vocabulary, labels = torch.cat([frequent, likely[:, 1:].flatten()]).unique(return_inverse=True)
    labels = labels[len(frequent) :].view_as(likely[:, 1:])
    with torch.autocast("cpu", torch.bfloat16):
        guess = head(table[tokens[:, 1:]].float(), given)
        scores = (guess @ table[vocabulary].T).log_softmax(-1)
    cross_entropy = -(scores.gather(-1, labels) * chances[:, 1:]).sum(-1).mean()
    row_error = functional.smooth_l1_loss(guess.float(), hidden[:, 1:].float())
    if head.training:
        return cross_entropy + 2 * row_error, None
    return cross_entropy, (scores.argmax(-1) == labels[..., 0]).float().mean()


def train(model, data, epochs, rows_per_step=16):
    torch.manual_seed(0)
    head, table = Head(model), model.lm_head.weight.detach()
    held_out, data = [x[:ROWS:4] for x in data], [x[ROWS:] for x in data]
    frequent = data[0].flatten().bincount().topk(2048).indices.int()
    optimizers = [
        torch.optim.Muon([p for p in head.parameters() if p.ndim == 2], 0.012, weight_decay=0.05),
        torch.optim.AdamW([p for p in head.parameters() if p.ndim == 1], 0.003, weight_decay=0),
    ]
    steps = epochs * len(data[0]) // rows_per_step
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(o, lambda i: min((i + 1) / 20, 1, 1.5 * (1 - i / steps)))
        for o in optimizers
    ]
    for epoch in range(epochs):
        for rows in torch.randperm(len(data[0])).split(rows_per_step):
            loss_and_hits(head.train(), table, frequent, *(x[rows] for x in data))[0].backward()
            for optimizer, schedule in zip(optimizers, schedules, strict=True):
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
        with torch.no_grad():
            loss, hits = loss_and_hits(head.eval(), table, frequent, *held_out)
        print(
            f"{time.strftime('%X')} epoch {epoch + 1}: loss {loss:.3f}, hits {hits:.3f}", flush=True
        )
    return head


def save(head, path):
    attention, ffn = head.block.self_attn, head.block.mlp
    parts = {
        "nextn.enorm": head.enorm,
        "nextn.hnorm": head.hnorm,
        "nextn.eh_proj": head.eh_proj,
        "nextn.shared_head_norm": head.norm,
        "attn_norm": head.block.input_layernorm,
        "attn_q": attention.q_proj,
        "attn_k": attention.k_proj,
        "attn_v": attention.v_proj,
        "attn_output": attention.o_proj,
        "post_attention_norm": head.block.post_attention_layernorm,
        "ffn_gate_shexp": ffn.gate_proj,
        "ffn_up_shexp": ffn.up_proj,
        "ffn_down_shexp": ffn.down_proj,
    }
    writer = gguf.GGUFWriter(path, "pyllmtp-demo-head")
    for name, module in parts.items():
        weight = module.weight.detach().numpy()
        kind = gguf.GGMLQuantizationType["Q8_0" if weight.ndim == 2 else "F32"]
        writer.add_tensor(f"{name}.weight", gguf.quantize(weight, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main():
    parser = argparse.ArgumentParser(description="Train the demo model's MTP head.")
    parser.add_argument("out", type=Path)
    parser.add_argument("--work", type=Path, required=True, help="folder for the training data")
    parser.add_argument("--batches", type=int, default=20)
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.bfloat16).eval()
    data = training_data(model, AutoTokenizer.from_pretrained(BASE), args.work, args.batches)
    save(train(model, data, args.epochs), args.out)


if __name__ == "__main__":
    main()
