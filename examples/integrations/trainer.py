"""Fine-tunes a small Llama with Hugging Face's Trainer, LoRA, bf16 and gradient accumulation."""

import tempfile

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from recomputed import MemoryBudget, RecomputeScheduler, Report
from recomputed.integrations.transformers import attach


def main() -> Report:
    config = LlamaConfig(
        hidden_size=64,
        intermediate_size=160,
        num_hidden_layers=4,
        num_attention_heads=2,
        vocab_size=64,
        use_cache=False,
    )
    model = get_peft_model(LlamaForCausalLM(config), LoraConfig(task_type="CAUSAL_LM"))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(64, (16, 64))]
    scheduler = RecomputeScheduler(MemoryBudget(activations="1MiB"))
    with tempfile.TemporaryDirectory() as directory:
        arguments = TrainingArguments(
            directory,
            max_steps=2,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            bf16=True,
            use_cpu=not torch.cuda.is_available(),
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        trainer = Trainer(model, arguments, train_dataset=data)
        attach(trainer, scheduler)
        trainer.train()
    return scheduler.report()


if __name__ == "__main__":
    print(main())
