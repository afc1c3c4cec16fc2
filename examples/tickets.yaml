model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
train_path: examples/data/tickets.jsonl
eval_path: examples/data/tickets_eval.jsonl
output_dir: out/tickets
global_batch_size: 8
num_train_epochs: 2
learning_rate: 1e-3
show_loss_step: 5
