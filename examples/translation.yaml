model_name_or_path: google-t5/t5-small
src_file_name: [examples/data/phrases.en, examples/data/phrases.en]
tgt_file_name: [examples/data/phrases.de, examples/data/phrases.fr]
src_tags: ["translate English to German:", "translate English to French:"]
mix_temperature: 5
output_dir: out/translation
global_batch_size: 8
