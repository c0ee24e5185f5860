"""The names of the columns that datasets use, with each group in order of precedence."""

CHAT_COLUMNS = ("messages", "conversations", "conversation")
# These are the parts of one prompt, in the order in which they are joined.
PART_COLUMNS = ("instruction", "context", "passage", "question", "input")
TASK_COLUMNS = ("instruction", "question", "input")  # The parts that can stand alone.
FALLBACK_COLUMNS = ("query", "problem", "inputs")
PROMPT_COLUMNS = (
    *(*CHAT_COLUMNS, "prompt", "text", *TASK_COLUMNS),
    *(*FALLBACK_COLUMNS, "turns", "chosen"),
)
# In a file with no prompt column, one of these names each row's image.
IMAGE_COLUMNS = ("image", "image_path", "file_name", "filename", "filepath", "path", "image_url")
SYSTEM_COLUMNS = ("system", "system_prompt", "system_message")
# These may be meant for the model too, so the reader names any that is not sent.
EXTRA_INPUT_COLUMNS = (
    *("history", "choices", "options", "documents", "contexts", "tools", "functions"),
    *("image", "images", "audio", "audios", "video", "videos"),
)

EXPECTED_COLUMNS = ("label", "expected", "answer", "output", "entities")
# These hold the reply that a training example teaches.
REPLY_COLUMNS = ("response", "completion", "answers", "target", "targets", "ideal", "chosen")
