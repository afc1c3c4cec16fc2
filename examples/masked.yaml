model_name_or_path: google-bert/bert-base-uncased
train_path: examples/data/text.jsonl
output_dir: out/masked
train_type: all
max_len: 128
