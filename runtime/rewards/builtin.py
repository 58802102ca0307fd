"""The reward functions that come with Reshard, in TRL's form."""

import os
import re
import zlib
from collections.abc import Callable
from typing import Any

from runtime.rewards import answers

ANSWER_COLUMNS = ("reward_model", "ground_truth", "answer", "solution")
# Reward files import it from here.
final_number = answers.final_number


def text_of(value: Any) -> str:
    """A plain text, or the content of a conversation's last message."""
    return value if isinstance(value, str) else str(value[-1]["content"])


def answer_of(completion: Any) -> str:
    """The model's last words. A tool's result that ends a conversation is no answer."""
    by_tool = not isinstance(completion, str) and completion[-1].get("role") == "tool"
    return "" if by_tool else text_of(completion)


def ground_truth(columns: dict[str, Any]) -> Any:
    """The right answer in one row's columns, under verl's name for it or a usual one."""
    for name in ANSWER_COLUMNS:
        value = columns.get(name)
        if name == "reward_model":
            value = value.get("ground_truth") if isinstance(value, dict) else None
        if value is not None:
            return value
    return None


def expected_answers(columns: dict[str, Any]) -> list[str]:
    """The answers that count as right for one row. A list of truths holds alternatives."""
    truth = ground_truth(columns)
    found = map(answers.expected_answer, truth if isinstance(truth, list) else [truth])
    return [each for each in found if each]


def gsm8k(completions: list[Any], **columns: Any) -> list[float | None]:
    return _accuracy(completions, columns, answers.has_number)


def math(completions: list[Any], **columns: Any) -> list[float | None]:
    return _accuracy(completions, columns, answers.has_answer)


def _accuracy(
    completions: list[Any], columns: dict[str, Any], is_right: Callable[[str, str], bool]
) -> list[float | None]:
    scores: list[float | None] = []
    for n, completion in enumerate(completions):
        right = expected_answers({key: columns[key][n] for key in ANSWER_COLUMNS if key in columns})
        correct = any(is_right(answer_of(completion), each) for each in right)
        scores.append(float(correct) if right else None)
    return scores


def letters(
    prompts: list[Any], completions: list[Any], completion_ids: list[list[int]]
) -> list[float]:
    """1 for the prompt's letter four times and the end; less for each wrong or extra token."""
    scores = []
    for prompt, completion, ids in zip(prompts, completions, completion_ids, strict=True):
        text = answer_of(completion)
        scores.append(text[:4].count(text_of(prompt)[-1:]) / max(4, len(text), len(ids) - 1))
    return scores


def synthetic(completion_ids: list[list[int]]) -> list[float]:
    """A hash of the answer, from 0 to 1: it costs nothing, and differs within a group."""
    return [zlib.crc32(str(ids).encode()) / 2**32 for ids in completion_ids]


def regex(pattern: str) -> Callable[..., list[float]]:
    search = re.compile(pattern, re.DOTALL).search
    return lambda completions: [float(bool(search(answer_of(each)))) for each in completions]


def classifier(path: str, label: str, *, reads_prompt: bool) -> Callable[..., list[float]]:
    """The probability of a label, by default the last; a model with one label gives its logit."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    path, _, revision = (path, "", "") if os.path.exists(path) else path.partition("@")
    options = {"revision": revision or "main", "local_files_only": True, "trust_remote_code": False}
    tokenizer = transformers.AutoTokenizer.from_pretrained(path, **options)
    model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
        path, use_safetensors=True, dtype=torch.float32, output_loading_info=True, **options
    )
    if report["missing_keys"]:
        raise ValueError(
            f"{path} is no trained classifier: it lacks {min(report['missing_keys'])}."
        )
    labels = {name.lower(): n for n, name in model.config.id2label.items()}
    if label and label.lower() not in labels:
        raise ValueError(f"{path} has no label {label}, only {', '.join(labels)}.")
    wanted = labels[label.lower()] if label else -1
    # RoBERTa's count of positions includes two that hold no token.
    room = getattr(model.config, "max_position_embeddings", 514)
    room = tokenizer.model_max_length if tokenizer.model_max_length <= room else room - 2
    independent = model.config.problem_type == "multi_label_classification"

    @torch.inference_mode()
    def score(text: str) -> float:
        # One text at a time, so that no score depends on its neighbours' padding.
        tokens = tokenizer(text or " ", truncation=True, max_length=room, return_tensors="pt")
        logits = model(**tokens).logits[0]
        if len(logits) > 1:
            logits = logits.sigmoid() if independent else logits.softmax(0)
        return float(logits[wanted])

    def classify(prompts: list[Any], completions: list[Any]) -> list[float]:
        starts = [p if isinstance(p, str) else text_of(p) + "\n\n" for p in prompts]
        pairs = zip(starts, map(answer_of, completions), strict=True)
        return [score(start + text if reads_prompt else text) for start, text in pairs]

    return classify
