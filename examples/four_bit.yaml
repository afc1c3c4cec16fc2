model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
train_path: examples/data/tickets.jsonl
eval_path: examples/data/tickets_eval.jsonl
output_dir: out/four_bit
load_in_4bit: true
global_batch_size: 8
learning_rate: 1e-3
