"""Prints GSM8K with its first three problems as worked examples before every other one. Takes the file's path."""

import json
import sys
from pathlib import Path

if __name__ == "__main__":
    rows = [json.loads(line) for line in Path(sys.argv[1]).read_text().splitlines()]
    shots = "".join(f"Question: {row['question']}\nAnswer: {row['answer']}\n\n" for row in rows[:3])
    for row in rows[3:]:
        print(json.dumps({"question": f"{shots}Question: {row['question']}\nAnswer:", "answer": row["answer"]}))
