"""Tiny published models of each kind, and chats for them."""

import functools
import json

import numpy as np
import torch

CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content | trim }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
WORDS = ["red", "green", "blue", "cat", "dog", "sun", "moon", "tree"]
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = {**SIZES, "num_key_value_heads": 2, "initializer_range": 0.2, "max_position_embeddings": 256}
KINDS = {
    "llama": ("LlamaForCausalLM", {**DECODER, "tie_word_embeddings": True}),
    "windowed": ("MistralForCausalLM", {**DECODER, "sliding_window": 12}),
    "scaled": ("GraniteForCausalLM", {**DECODER, "logits_scaling": 4.0}),
    "gpt2": (
        "GPT2LMHeadModel",
        {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256, "initializer_range": 0.2},
    ),
    "t5": ("T5ForConditionalGeneration", {"d_model": 32, "d_ff": 64, "d_kv": 8, "num_layers": 1, "num_heads": 4}),
    "bert": ("BertForMaskedLM", {**SIZES, "max_position_embeddings": 256}),
}


def tokenizer(template=None):
    """Bytes, and the words above. Its padding is its end token."""
    import tokenizers
    import transformers

    inner = tokenizers.ByteLevelBPETokenizer()
    inner.train_from_iterator(
        [" ".join(WORDS * 2), *WORDS] * 9, 400, show_progress=False, special_tokens=["<|end|>", "<|start|>"]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(inner.to_str()), eos_token="<|end|>", chat_template=template
    )


@functools.cache
def published(kind, parent):
    """Its folder. Llama's weights are stored in bfloat16, and it alone has a chat template."""
    import transformers

    (name, sizes), own = KINDS[kind], tokenizer(CHAT_TEMPLATE if kind == "llama" else None)
    model = getattr(transformers, name)
    tokens = {"eos_token_id": 0, "bos_token_id": None} | (
        {"decoder_start_token_id": 1, "pad_token_id": 1} if kind == "t5" else {}
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        built = model(model.config_class(vocab_size=len(own), **sizes, **tokens))
    built.to(torch.bfloat16 if kind == "llama" else torch.float32).save_pretrained(parent / kind)
    own.save_pretrained(parent / kind)
    return parent / kind


def samples(count=48):
    """Three clients, each with an instruction of its own. The last quarter is for testing."""
    rng, rows = np.random.default_rng(0), []
    for number in range(count):
        words, task = rng.choice(WORDS, rng.integers(3, 7)).tolist(), number % 3
        answer = " ".join([words[:1], words[-2:], words][task])
        row = {"prompt": f"{['First', 'Last two', 'All'][task]}: {' '.join(words)}", "completion": answer}
        rows.append(row | {"user": f"u{task}", "split": "test" if 4 * number >= 3 * count else "train"})
    return rows


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def encoded(own, prompt, answer):
    """The tokens of a prompt and of its answer, written out as each template has them."""
    if own.chat_template:
        texts = f"<|start|>user\n{prompt}<|end|>\n<|start|>assistant\n", f"{answer}<|end|>"
    else:
        preamble = (
            "Below is an instruction that describes a task. Write a response that appropriately completes the request."
        )
        texts = f"{preamble}\n\n### Instruction:\n{prompt} \n\n### Response:", f" {answer}<|end|>"
    return own(list(texts), add_special_tokens=False).input_ids


def summed_loss(model, own, prompt, answer):
    """What `transformers` computes for one text, times its scored tokens; and their number."""
    asked, answered = encoded(own, prompt, answer)
    ids, labels = asked + answered, [-100] * len(asked) + answered
    if model.config.is_encoder_decoder:
        ids, labels = [*asked, 0], own(f"{answer}<|end|>").input_ids
    count = sum(label >= 0 for label in labels)
    return model(input_ids=torch.tensor([ids]), labels=torch.tensor([labels])).loss * count, count


def mean_loss(model, own, rows):
    losses, counts = zip(*(summed_loss(model, own, row["prompt"], row["completion"]) for row in rows), strict=True)
    return sum(losses) / sum(counts)
