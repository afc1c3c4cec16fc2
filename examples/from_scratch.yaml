model_name_or_path: examples/small_llama.json
from_scratch: true
tokenizer_name: HuggingFaceTB/SmolLM2-135M-Instruct
train_path: examples/data/text.jsonl
output_dir: out/from_scratch
max_len: 256
learning_rate: 1e-3
