"""What the comparisons with transformers and TRL share."""

import torch

PROMPTS = ["abc", "dddddd", "e", "fghijkl"]
RECORDING_REWARD = """
import json

def score(completion_ids, **_):
    with open(__file__ + ".jsonl", "a") as file:
        file.writelines(json.dumps(ids) + "\\n" for ids in completion_ids)
    return [sum(ids) % 7 / 7 for ids in completion_ids]
"""


def tokens(text):
    return [1, *(4 + ord(letter) - ord("a") for letter in text)]


def gradients_of(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def trl_trainer(kind, tmp_path, folder, rows, batch, settings=None, **arguments):
    import trl
    from datasets import Dataset

    config = getattr(trl, f"{kind}Config")(
        output_dir=str(tmp_path / "trl"),
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": torch.float32},
        per_device_train_batch_size=batch,
        report_to="none",
        **(settings or {}),
    )
    dataset = Dataset.from_list(rows)
    return getattr(trl, f"{kind}Trainer")(
        str(folder), args=config, train_dataset=dataset, **arguments
    )
