model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
train_path: examples/data/preferences.jsonl
output_dir: out/preferences
objective: dpo
global_batch_size: 8
learning_rate: 5e-5
