"""Fine-tuning with a memory: what it learns beside LoRA, its sources, its cost, and forgetting."""
