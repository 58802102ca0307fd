"""Tiny models that call tools in the real families' chat templates, and tools for them."""

import json
from functools import cache

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.support.conversations import TRL_TEMPLATES
from tests.support.data import save_rows
from tests.support.models import save_tiny

ENDS = {"qwen2_5": "<|im_end|>", "qwen3": "<|im_end|>", "llama3_1": "<|eot_id|>"}
_SPECIAL = [
    *("<|im_start|>", "<|im_end|>", "<|begin_of_text|>", "<|start_header_id|>"),
    *("<|end_header_id|>", "<|eot_id|>", "<|eom_id|>", "<|python_tag|>"),
]
# TOOL_DELAYS in the folder, if it is there, has the longest pause in a call.
TOOLS = '''
import asyncio, os, pathlib, random, subprocess, time

def _dawdle():
    if (path := pathlib.Path(__file__).with_name("TOOL_DELAYS")).exists():
        time.sleep(random.SystemRandom().uniform(0, float(path.read_text())))

def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One.
        b: Two.
    """
    _dawdle()
    return a + b

async def roll() -> str:
    """Rolls."""
    _dawdle()
    await asyncio.sleep(0)
    return "x" * random.randint(1, 6)

def fail(how: str) -> str:
    """Fails.

    Args:
        how: How.
    """
    if how == "hang":
        child = subprocess.Popen(["sleep", "600"])
        with pathlib.Path(__file__).with_name("pids").open("a") as file:
            print(child.pid, file=file)
        child.wait()
    if how == "die":
        os.kill(os.getpid(), 9)
    if how == "flood":
        return "y" * 100_000_000
    if how == "yield":
        return (each for each in how)
    raise ValueError("no luck")

class Counter:
    def reset(self, start, **row):
        self.total, self.seen, self.file = start, {(0, 1)}, open(__file__)
        self.file.close()
        return f" Reach {random.randint(1, 9)}." if start % 3 else None

    def add(self, a: int, b: int) -> int:
        """Adds.

        Args:
            a: One.
            b: Two.
        """
        _dawdle()
        self.total += a + b
        return self.total

    def get_reward(self):
        return self.total / 10

    def _double(self):
        return 2 * self.total

def score(completions, completion_ids, log_extra, **others):
    log_extra("ids", [" ".join(map(str, ids)) for ids in completion_ids])
    return [len(turns) + sum(ids) % 7 / 7 for turns, ids in zip(completions, completion_ids)]

def doubled(environments, **others):
    assert all(each.seen == {(0, 1)} for each in environments)
    return [each._double() for each in environments]
'''


def call(name, template="qwen3", **arguments):
    """As the template's models write it."""
    if template == "llama3_1":
        return json.dumps({"name": name, "parameters": arguments})
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@cache
def _trained():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=700,
        special_tokens=_SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    texts = [TRL_TEMPLATES[name].read_text().replace("\\n", "\n") for name in ENDS]
    schema = '{"type": "function", "function": {"name": "description": "parameters": "properties"'
    tokenizer.train_from_iterator([*texts, *[schema] * 30], trainer)
    return tokenizer.to_str()


def save_tool_tokenizer(folder, template="qwen3", words=(), **settings):
    """Each of `words` becomes one token."""
    tokenizer = Tokenizer.from_str(_trained())
    tokenizer.add_tokens(list(words))
    tokenizer.save(str(folder / "tokenizer.json"))
    defaults = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|begin_of_text|>",
        "eos_token": ENDS.get(template, "<|im_end|>"),
        "chat_template": TRL_TEMPLATES[template].read_text(),
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(defaults | settings))
    return tokenizer


def save_caller(folder, words, template="qwen3", end=2.0, **config):
    """A random model whose tokens are `words`, about equally often, or `end` times the end token.

    A word may be a whole call. Its odds depend on the context, so a wrong KV cache shows.
    """
    import math

    from safetensors.torch import load_file, save_file

    folder.mkdir(parents=True)
    tokenizer = save_tool_tokenizer(folder, template, words)
    last = tokenizer.token_to_id(ENDS[template])
    sizes = {"vocab_size": tokenizer.get_vocab_size(), "max_position_embeddings": 2048}
    save_tiny(folder, **sizes | {"eos_token_id": last, "num_hidden_layers": 2} | config)
    save_tool_tokenizer(folder, template, words)
    tensors = load_file(folder / "model.safetensors")
    # A large first channel, which the last norm makes about constant, acts as the head's bias.
    tensors["model.embed_tokens.weight"] *= 5
    tensors["model.embed_tokens.weight"][:, 0] = 8
    tensors["model.norm.weight"][0] = 1
    head = tensors["lm_head.weight"]
    head[:, 0] = -4
    head[[tokenizer.token_to_id(each) for each in words], 0] = 0
    head[last, 0] = math.log(end) / 6
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def tool_keys(folder, words, tools=("add", "roll"), **model):
    """The keys of a run in which a `save_caller` model has these tools."""
    (folder / "tools.py").write_text(TOOLS)
    rows = [{"prompt": f"Task {n}{'!' * n}", "start": n} for n in range(8)]
    return {
        "algorithm": "grpo",
        "models.actor.path": save_caller(folder / "model", words, **model),
        "data.path": save_rows(folder / "rows.jsonl", rows),
        "reward.fn": f"{folder}/tools.py:score",
        "generation.tools": f"[{','.join(f'{folder}/tools.py:{name}' for name in tools)}]",
        "generation.max_new_tokens": 90,
        "generation.samples_per_prompt": 4,
        "train.batch_size": 3,
        "train.steps": 3,
        "train.lr": 1e-3,
        "train.beta1": 0,
        "train.eps": 1e-3,
        "checkpoint.every_steps": 1,
        "checkpoint.keep": 3,
    }
