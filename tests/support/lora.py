"""Adapters made by PEFT itself, and rows to train them on."""

import json

from search.plan.model.lora import Lora
from search.plan.model.reading import read_spec
from tests.support import models
from tests.support.references import PROMPTS, tokens
from toolkit.inputs.peft_config import PeftConfig

PAIRS = [
    {"prompt": prompt, "chosen": "lkjihgfed"[2 * n :], "rejected": "ab" * n + "c"}
    for n, prompt in enumerate(PROMPTS)
]


def save_adapter(folder, base, scores=False, **options):
    """With B away from zero, or A would have no gradient."""
    import peft
    import torch

    task = "SEQ_CLS" if scores else "CAUSAL_LM"
    options = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear", **options}
    torch.manual_seed(1)
    model = peft.get_peft_model(
        models.load(base, scores), peft.LoraConfig(task_type=task, **options)
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.normal_(std=0.1)
    model.save_pretrained(folder)
    return folder


def load_adapter(folder, base, scores=False):
    import peft

    return peft.PeftModel.from_pretrained(models.load(base, scores), folder, is_trainable=True)


def peft_gradients(model):
    """By our names for the parameters."""
    return {
        name.removeprefix("base_model.model.")
        .replace(".default", "")
        .replace(".modules_to_save", ""): parameter.grad
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }


def one_step_keys(folder):
    """One unclipped step on PAIRS. With beta1=0, the checkpoint's exp_avg is its gradient."""
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, PAIRS)))
    return {
        "data.path": folder / "rows.jsonl",
        "train.batch_size": len(PAIRS),
        "train.steps": 1,
        "train.beta1": 0,
        "train.max_grad_norm": 0,
    }


def answers(side):
    return [(tokens(pair["prompt"]), [*tokens(pair[side])[1:], 2]) for pair in PAIRS]


def dpo_loss(model, beta=0.1):
    """Of a PEFT model, with its base as the reference."""
    import torch

    def margins():
        chosen, rejected = (
            torch.stack([models.logprobs(model, *each).sum() for each in answers(side)])
            for side in ("chosen", "rejected")
        )
        return chosen - rejected

    with torch.no_grad(), model.disable_adapter():
        reference = margins()
    return -torch.nn.functional.logsigmoid(beta * (margins() - reference)).mean()


def adapted_weights(mesh, base, adapter=None, seed=0, **options):
    """With a PEFT adapter, or with a new one of these options."""
    from runtime.model.adapter_start import AdapterStart
    from runtime.model.loading import fill
    from runtime.model.peft_files import AdapterFile
    from runtime.model.pretrained import Pretrained
    from runtime.model.weights import Weights

    spec, files = read_spec(base), Pretrained(base)
    spec = spec.with_lora(PeftConfig.read(adapter).lora(spec) if adapter else Lora(**options))
    weights = Weights(spec, mesh.layout, mesh.network.rank, mesh.device)
    start = AdapterStart(files, adapter and AdapterFile(adapter), seed)
    fill(weights.flat, weights.arrangement, start, base=files)
    return weights
