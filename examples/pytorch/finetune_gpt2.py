"""Fine-tunes distilgpt2 with Hugging Face's Trainer. Kill it, and it resumes from the server.

    python examples/pytorch/finetune_gpt2.py [--lora] [TEXT_FILE ...]
    torchrun --nproc-per-node 2 examples/pytorch/finetune_gpt2.py

With --local it uses the stock Trainer and no server, so that the losses can be compared.
"""

import argparse
import hashlib
import tempfile
from pathlib import Path

import peft
import torch
import transformers

import stepwell.hf

PRETRAINED = "distilbert/distilgpt2"
DOCS = Path(__file__).resolve().parents[2] / "docs"

Example = dict[str, torch.Tensor]


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Fine-tunes distilgpt2 on text files.")
    add = parser.add_argument
    add("text", type=Path, nargs="*", help="UTF-8 files (default: Stepwell's docs)")
    add("--lora", action="store_true", help="train LoRA adapters, and freeze the rest")
    add("--local", action="store_true", help="use the stock Trainer, and no server")
    add("--name", default="distilgpt2", help="the model's name on the server (%(default)s)")
    add("--steps", type=int, default=30, help="the length of the run (%(default)s)")
    add("--batch-size", type=int, default=4, help="sequences for each worker (%(default)s)")
    add("--tokens", type=int, default=128, help="tokens in each sequence (%(default)s)")
    add("--save", type=Path, help="a folder for the trained model")
    return parser.parse_args()


def read_examples(files: list[Path], length: int) -> list[Example]:
    """The files' text, cut into sequences of `length` tokens."""
    text = "\n\n".join(file.read_text("utf-8") for file in files)
    tokens = transformers.AutoTokenizer.from_pretrained(PRETRAINED).encode(text, verbose=False)
    if len(tokens) < length:
        raise SystemExit(f"the text has {len(tokens)} tokens, and one sequence takes {length}")
    rows = torch.tensor(tokens).unfold(0, length, length)
    return [{"input_ids": row, "labels": row} for row in rows]


def load_model(lora: bool) -> torch.nn.Module:
    transformers.set_seed(0)
    net = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED)
    config = peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1, fan_in_fan_out=True)
    return peft.get_peft_model(net, config) if lora else net


def digest(net: torch.nn.Module) -> str:
    hashed = hashlib.sha256()
    for param in net.parameters():
        hashed.update(param.detach().cpu().numpy().tobytes())
    return hashed.hexdigest()[:16]


def train(args: argparse.Namespace, scratch: str) -> None:
    data = read_examples(args.text or sorted(DOCS.glob("*.md")), args.tokens)
    net = load_model(args.lora)
    settings = transformers.TrainingArguments(
        output_dir=scratch,
        max_steps=args.steps,
        per_device_train_batch_size=args.batch_size,
        learning_rate=5e-3 if args.lora else 1e-4,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        logging_steps=1,
        report_to="none",
    )

    if args.local:
        trainer = transformers.Trainer(net, settings, train_dataset=data)
    else:
        trainer = stepwell.hf.Trainer(net, settings, train_dataset=data, name=args.name)
    trainer.train()

    if args.save:
        trainer.save_model(str(args.save))
    if trainer.is_world_process_zero():
        losses = (entry["loss"] for entry in trainer.state.log_history if "loss" in entry)
        print("losses:", *(f"{loss:.5f}" for loss in losses))
        print("weights:", digest(net))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        train(parse_args(), folder)
