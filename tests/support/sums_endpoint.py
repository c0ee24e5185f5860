"""A mock endpoint whose models are right or wrong about sums, and an eval that tells them apart."""

# What each model of the mock endpoint replies to "What is N + 1?", and to anything else.
MODELS = {
    "right": lambda n, text: f"It is {n + 1}." if n is not None else f"On {text[::-1]}, I agree.",
    "wrong": lambda n, text: MODELS["right"](n and n + (n < 15), text),
    "looping": lambda n, text: MODELS["right"](n, text) if n is not None else "a man who is " * 9,
}


def answer(request):
    if not request.path.endswith("/chat/completions"):
        return 404, {"error": {"message": "No such route"}}
    text, model = request.body["messages"][-1]["content"], request.body["model"]
    if model == "picky":
        if text.endswith("+ 1?"):
            return 400, {"error": {"message": "No sums"}}
        model = "right"
    if model not in MODELS:
        return 503, {"error": {"message": "Down"}}
    number = int(text.split()[2]) if text.endswith("+ 1?") else None
    message = {"content": MODELS[model](number, text)}
    return 200, {"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]}


# 40 cases, of which the model `wrong` misses the 14 that are tagged small.
SUMS = [
    {"prompt": f"What is {n} + 1?", "expected": n + 1, "tags": ["small" if n < 15 else "large"]}
    for n in range(1, 41)
]
