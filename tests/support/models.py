"""Small random checkpoints, made by transformers itself."""

import json
import shutil

from tests.support.shared import ROOT

TINY = ROOT / "conf/shapes/tiny"


# Few plans divide these experts evenly. Qwen's second layer is dense.
EXPERTS = {
    "qwen3_moe": {
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 24,
        "norm_topk_prob": True,
        "mlp_only_layers": [1],
    },
    "mixtral": {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 24},
}


def save_tiny(
    folder, family="llama", scores=False, seed=0, shard_size="1GB", fused=False, **config
):
    """The built-in tokenizer gets a character for each further token of the vocabulary.

    `fused` stores a layer's experts as two tensors, and not as three for each expert.
    """
    import torch
    import transformers

    sizes = {
        "vocab_size": 16,
        "hidden_size": 48,
        "intermediate_size": 70,
        "num_hidden_layers": 3,
        "num_attention_heads": 6,
        "num_key_value_heads": 3,
        "head_dim": 8,
        "max_position_embeddings": 256,
        "initializer_range": 0.1,
        "tie_word_embeddings": False,
        "bos_token_id": 1,
        "eos_token_id": 2,
        **EXPERTS.get(family, {}),
    }
    head = {"num_labels": 1, "pad_token_id": 0} if scores else {}
    settings = transformers.AutoConfig.for_model(family, **{**sizes, **head, **config})
    kind = "AutoModelForSequenceClassification" if scores else "AutoModelForCausalLM"
    torch.manual_seed(seed)
    model = getattr(transformers, kind).from_config(settings)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:  # Ones and zeros would hide a norm or a bias that is ignored.
                parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size=shard_size, save_original_format=not fused)
    shutil.copy(TINY / "tokenizer_config.json", folder)
    tokenizer = json.loads((TINY / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab.update({chr(0x4E00 + n): n for n in range(len(vocab), settings.vocab_size)})
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def load(folder, scores=False):
    import torch
    import transformers

    kind = "AutoModelForSequenceClassification" if scores else "AutoModelForCausalLM"
    options = {"num_labels": 1} if scores else {}
    return getattr(transformers, kind).from_pretrained(folder, dtype=torch.float32, **options)


def logprobs(model, prompt, response, temperature=1.0):
    """Of one response, by transformers."""
    import torch

    tokens = torch.tensor([[*prompt, *response]])
    logits = model(tokens).logits[0, len(prompt) - 1 : -1] / temperature
    return logits.log_softmax(-1).gather(1, tokens[0, len(prompt) :, None])[:, 0]


def outputs(model, prompts, responses, temperature=1.0):
    """The log-probs and entropies of several responses, end to end, as a loss gets them."""
    import torch

    from toolkit import Output

    logits = [
        model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
        for prompt, response in zip(prompts, responses, strict=True)
    ]
    policy = torch.distributions.Categorical(logits=torch.cat(logits) / temperature)
    targets = torch.tensor([token for response in responses for token in response])
    return Output(logprobs=policy.log_prob(targets), entropy=policy.entropy())


def scores(model, prompt, response):
    """A classifier's number before each token of one response, and after the last."""
    import torch

    hidden = model.model(torch.tensor([[*prompt, *response]])).last_hidden_state
    return model.score(hidden)[0, len(prompt) - 1 :, 0]


def save_with_many_ends(folder, **settings):
    """Many end tokens give answers of many lengths."""
    return save_tiny(folder, vocab_size=301, eos_token_id=[2, *range(270, 290)], **settings)
