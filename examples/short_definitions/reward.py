END_TOKEN = 2  # SmolLM2's <|im_end|>


def short_sentence(completions: list, completion_ids: list[list[int]], **_: object) -> list[float]:
    """1 for an answer of at least four words that ends before generation cuts it off."""
    return [
        float(ids[-1] == END_TOKEN and len(messages[0]["content"].split()) >= 4)
        for messages, ids in zip(completions, completion_ids, strict=True)
    ]
