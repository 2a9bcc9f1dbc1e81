"""The usual loop: peft, one client after another, each batch padded to its longest text. Run as: SCRIPT SETTINGS.

It takes all the cores by torch's threads. The settings are JSON, from language.py.
"""

import json
import sys

import peft
import torch
import transformers

PREAMBLE = "Below is an instruction that describes a task. Write a response that appropriately completes the request."


def encode(tokenizer, row: dict, template: str) -> list[list[int]]:
    asked = " ".join(filter(None, [row["instruction"], row["input"]]))
    if template == "alpaca":
        texts = f"{PREAMBLE}\n\n### Instruction:\n{asked} \n\n### Response:", f" {row['output']}"
    else:
        turn = [{"role": "user", "content": asked}]
        texts = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True), row["output"]
    return tokenizer([texts[0], texts[1] + tokenizer.eos_token], add_special_tokens=False).input_ids


def loss_of(model, batch: list[list[list[int]]]) -> torch.Tensor:
    def padded(rows, filler):
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, filler)

    return model(
        input_ids=padded([prompt + answer for prompt, answer in batch], 0),
        attention_mask=padded([[1] * len(prompt + answer) for prompt, answer in batch], 0),
        labels=padded([[-100] * len(prompt) + answer for prompt, answer in batch], -100),
    ).loss


def main(model: str, data: str, template: str, first: str, out: str, rounds: int, batch: int, lr: float) -> None:
    tokenizer, clients = transformers.AutoTokenizer.from_pretrained(model), {}
    with open(data, encoding="utf-8") as file:
        for row in map(json.loads, file):
            clients.setdefault(row["client"], []).append(encode(tokenizer, row, template))
    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, use_cache=False)
    module = peft.PeftModel.from_pretrained(base, first, is_trainable=True).train()
    trained = [weight for weight in module.parameters() if weight.requires_grad]
    total = sum(map(len, clients.values()))
    for number in range(1, rounds + 1):
        start, mean = torch.nn.utils.parameters_to_vector(trained).detach(), 0
        for samples in clients.values():
            torch.nn.utils.vector_to_parameters(start.clone(), trained)
            optimizer = torch.optim.AdamW(trained, lr, weight_decay=0)
            for place in range(0, len(samples), batch):
                optimizer.zero_grad()
                loss_of(module, samples[place : place + batch]).backward()
                optimizer.step()
            mean += torch.nn.utils.parameters_to_vector(trained).detach() * len(samples) / total
        torch.nn.utils.vector_to_parameters(mean, trained)
        print(f"round {number}/{rounds}", flush=True)
    module.save_pretrained(out, save_embedding_layers=False)
    print("finished", flush=True)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
