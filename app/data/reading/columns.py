"""What each column and message key means, in the data formats of TRL, LLaMA-Factory, ms-swift, axolotl and OpenAI.

A filled column that is listed here is used, or its row is refused. Any other is bookkeeping, and is passed over.
"""


def _by_name(names_by_meaning: dict[str, str]) -> dict[str, str]:
    return {name: meaning for meaning, names in names_by_meaning.items() for name in names.split()}


MEDIA = "image images image_url image_path video videos audio audios input_audio"
REASONING = "reasoning_content reasoning thinking"

# Where a row has several names for one meaning, they count in this order.
COLUMNS = _by_name(
    {
        "conversation": "messages conversations conversation",
        "prompt": "instruction prompt question query problem inputs request message_1",
        "input": "input",
        "context": "context contexts passage passages paragraph article document documents background knowledge "
        "schema sql_context content dialogue",
        "choices": "choices options",
        "choice columns": "option_a option1 opa choice_a choice1 d",
        "system": "system system_prompt system_message",
        "history": "history",
        "tools": "tools functions",
        "template variables": "chat_template_kwargs",
        "answer": "output completion response answer answers solution target targets generation corrected message_2",
        "summary": "summary highlights",
        "reasoning": f"{REASONING} reasoning_trace chain_of_thought cot complex_cot rationale",
        "critique": "reflection critiques",
        "steps": "completions",
        "chosen": "chosen chosen_response chosen_messages chosen_answer response_chosen preferred_output",
        "rejected": "rejected rejected_response rejected_messages rejected_answer response_rejected "
        "non_preferred_output",
        "verdict": "label kto_tag is_correct",
        "weight": "weight loss_weight sample_weight",
        "text": "text",
        "segments": "segments",
        "token ids": "input_ids",
        "token labels": "labels",
        "attention mask": "attention_mask",
        "loss mask": "completion_mask assistant_masks loss_mask",
        "packed lengths": "seq_lengths",
        "tree": "replies message_tree_id",
        "speaker": "role",
        "media": MEDIA,
    }
)
# These say nothing about a prompt.
OF_ANSWERS = {"answer", "summary", "reasoning", "critique", "steps", "verdict", "weight", "token labels"}
OF_ANSWERS |= {"is learnt", "is masked", "partial mask"}

# For a filled column that its row has no use for: why that matters, and what to do besides leaving it out.
REFUSALS = {
    "media": "holds images, sound or video, and zerotune trains on text only. Remove such rows",
    "tree": "marks the row as a message in a thread, not a whole conversation. Write each thread as 'messages'",
    "steps": "holds several answers or steps. Choose what to learn with --answer_format",
    "critique": "says that the answer needs mending. Choose what to learn with --answer_key or --answer_format",
    "packed lengths": "says that several rows were packed into one. Give them singly",
    "choice columns": "looks like one of several choices. Put them into the prompt with --prompt_format",
}
MISFIT = (
    "would change what the row teaches, and does not fit its other columns. Say which are meant with --prompt_key and "
    "--answer_key, with --prompt_format and --answer_format, or with --text_key"
)

MESSAGE_KEYS = _by_name(
    {
        "role": "role from",
        "content": "content value text refusal",
        "calls": "tool_calls function_call",
        "name": "name",
        "call id": "tool_call_id",
        "tools": "tools",
        "reasoning": f"{REASONING} tool_plan",
        "is learnt": "weight loss train training trainable loss_weight loss_scale loss_mask step_loss_mask label",
        "is masked": "masked mask",
        "partial mask": "train_detail training_detail",
        "foreign form": "function_calls functions tool_responses channel recipient",
        "media": MEDIA,
    }
)
MESSAGE_REFUSALS = {
    "media": REFUSALS["media"],
    "partial mask": "masks a part of a turn, and a turn is learnt whole or not at all. Write the row as 'segments'",
    "foreign form": "is in one model's own form. Write it as tools, tool_calls, tool messages or reasoning_content",
}

ROLES = _by_name(
    {
        "system": "system developer",
        "user": "user human prompter",
        "assistant": "assistant gpt chatgpt model bot",
        "call": "function_call tool_call",
        "tool": "tool observation function tool_response function_response ipython environment",
    }
)
PLAIN_ROLES = {name: role for name, role in ROLES.items() if role in ("system", "user", "assistant")}
# A round is a question and its answer in one object, under these keys.
ROUND_KEYS = PLAIN_ROLES | {"input": "user", "output": "assistant"}

# The types of the parts that a message's content can be a list of.
PARTS = _by_name(
    {
        "content": "text input_text output_text",
        "reasoning": "reasoning thinking",
        "calls": "tool_call",
    }
)
