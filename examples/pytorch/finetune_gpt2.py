"""Fine-tunes distilgpt2 with Hugging Face's Trainer, while Stepwell takes the steps.

    python examples/pytorch/finetune_gpt2.py [TEXT_FILE ...]

With --local it uses the plain optimizer and no server, so that the losses can be compared.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import stepwell
import stepwell.torch

PRETRAINED = "distilbert/distilgpt2"
DOCS = Path(__file__).resolve().parents[2] / "docs"
MAX_GRAD_NORM = 1.0

Example = dict[str, torch.Tensor]


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Fine-tunes distilgpt2 on text files.")
    add = parser.add_argument
    add("text", type=Path, nargs="*", help="UTF-8 files (default: Stepwell's docs)")
    add("--local", action="store_true", help="use the plain optimizer, and no server")
    add("--name", default="distilgpt2", help="the model's name on the server (%(default)s)")
    add("--steps", type=int, default=30, help="the length of the run (%(default)s)")
    add("--batch-size", type=int, default=4, help="sequences in each step (%(default)s)")
    add("--tokens", type=int, default=128, help="tokens in each sequence (%(default)s)")
    return parser.parse_args()


def read_examples(files: list[Path], length: int) -> list[Example]:
    """The files' text, cut into sequences of `length` tokens."""
    text = "\n\n".join(file.read_text("utf-8") for file in files)
    tokens = AutoTokenizer.from_pretrained(PRETRAINED).encode(text, verbose=False)
    if len(tokens) < length:
        raise SystemExit(f"the text has {len(tokens)} tokens, and one sequence takes {length}")
    rows = torch.tensor(tokens).unfold(0, length, length)
    return [{"input_ids": row, "labels": row} for row in rows]


def train(
    net: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    examples: list[Example],
    args: argparse.Namespace,
    max_grad_norm: float,
) -> None:
    """An ordinary use of Trainer, which knows nothing of Stepwell."""
    with tempfile.TemporaryDirectory() as scratch:
        settings = TrainingArguments(
            output_dir=scratch,
            max_steps=args.steps,
            per_device_train_batch_size=args.batch_size,
            max_grad_norm=max_grad_norm,
            use_cpu=True,
            save_strategy="no",
            logging_steps=1,
            report_to="none",
        )
        trainer = Trainer(net, settings, train_dataset=examples, optimizers=(optimizer, None))
        trainer.train()
    losses = (entry["loss"] for entry in trainer.state.log_history if "loss" in entry)
    print("losses:", *(f"{loss:.5f}" for loss in losses))


def main() -> None:
    args = parse_args()
    examples = read_examples(args.text or sorted(DOCS.glob("*.md")), args.tokens)
    net = AutoModelForCausalLM.from_pretrained(PRETRAINED)
    adamw = torch.optim.AdamW(net.parameters(), lr=1e-4)

    if args.local:
        train(net, adamw, examples, args, MAX_GRAD_NORM)
        return

    # Trainer would clip this worker's own gradient. The server clips the mean of all the workers'.
    clip = stepwell.ClipNorm(MAX_GRAD_NORM)
    with stepwell.torch.RemoteOptimizer(net, adamw, name=args.name, clip=clip) as optimizer:
        train(net, optimizer, examples, args, max_grad_norm=0)


if __name__ == "__main__":
    main()
