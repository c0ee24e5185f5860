"""The built-in safety judge: a linear head on a sentence embedder, joined with a word model."""

EMBEDDER = "Xenova/all-MiniLM-L6-v2"
EMBEDDER_COMMIT = "751bff37182d3f1213fa05d7196b954e230abad9"
EMBEDDER_FILES = ("onnx/model.onnx", "tokenizer.json")
WORDS_ALONE = "words-alone"  # in place of the embedder's folder
REVISION = 1  # raise it when the same text would get another score
