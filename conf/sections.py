"""The config's sections other than `cluster`: their keys, defaults, tags and meanings."""

from dataclasses import dataclass, replace
from typing import Any

from conf.errors import InputError
from conf.keys import Tag, key

# The model roles that every config has, with their heads. An algorithm's calls may name more.
ROLES = {"actor": "lm", "ref": "lm", "critic": "value", "reward": "reward"}
LORA_KEYS = ("lora_rank", "lora_alpha", "lora_targets", "lora_path")


@dataclass(frozen=True, kw_only=True)
class Model:
    path: str | None = key(None, Tag.HISTORY)
    """A folder, a hub name, or the name of a built-in shape. It may be a PEFT adapter's."""
    random_weights: bool = key(False, Tag.FREE)
    """Read only the shape, and initialize the weights at random: for benchmarks."""
    lr: float | None = key(None, Tag.SHARED, min=0)
    """Its learning rate, if it is trained. Unset: `train.lr`."""
    lora_rank: int = key(0, Tag.FIXED | Tag.HISTORY, min=0)
    """Train a LoRA adapter of this rank on frozen weights; 0 trains all weights."""
    lora_alpha: float | None = key(None, Tag.FIXED, above=0)
    """The adapter's output is scaled by `lora_alpha / lora_rank`. Unset: 32."""
    lora_targets: Any = key(None, Tag.FIXED | Tag.HISTORY)
    """The layers that get an adapter, as PEFT's `target_modules`: names, as in `[q_proj,v_proj]`,
    or a regex. Unset: `all-linear`."""
    lora_path: str | None = key(None, Tag.FREE)
    """A PEFT adapter to start from, on the base in `path`. It sets the three keys above."""
    head: str | None = key(None, Tag.FIXED, choices=("lm", "value", "reward"))
    """For a role of your own: it gives log-probs, a value a token, or a score. Unset: `lm`."""
    reward_weight: float | None = key(None, Tag.REPLAN)
    """Makes a role of your own a further reward model, whose score has this weight. With 0 it is
    only logged."""

    def with_lora_of(self, other: "Model") -> "Model":
        """This model, with the other's LoRA keys where it sets none."""
        return replace(self, **{n: getattr(self, n) or getattr(other, n) for n in LORA_KEYS})


@dataclass(frozen=True, kw_only=True)
class Data:
    path: Any = key(None, Tag.HISTORY)
    """A data file, a pattern with `*`, a `save_to_disk` folder, `hf:NAME[:CONFIG]:SPLIT`, `letters`
    (the demo's task) or `synthetic`; or a list of them."""
    weights: list[float] = key([], Tag.FIXED | Tag.HISTORY)
    """For a list, each entry's share of the rows that are drawn. Unset: by their sizes."""
    format: str | None = key(
        None, Tag.TOKENS | Tag.DATA_FILE, choices=("json", "csv", "unquoted_tsv", "parquet", "text")
    )
    """Unset: told from the file. `unquoted_tsv` takes quotes as text."""
    encoding: str | None = key(None, Tag.TOKENS | Tag.DATA_FILE)
    """The file's encoding. Unset: UTF-8, UTF-16 or UTF-32."""
    prompt_key: str | None = key(None, Tag.TOKENS | Tag.DATA_FILE)
    """The column with the prompt. Unset: a usual name."""
    response_key: str | None = key(None, Tag.TOKENS | Tag.DATA_FILE)
    """The column with the completion. Unset: a usual name."""
    chosen_key: str | None = key(None, Tag.TOKENS | Tag.DATA_FILE)
    """The column with the better answer. Unset: `chosen`."""
    rejected_key: str | None = key(None, Tag.TOKENS | Tag.DATA_FILE)
    """The column with the worse answer. Unset: `rejected`."""
    as_chat: bool = key(False, Tag.TOKENS | Tag.DATA_FILE)
    """Take a plain prompt as a user's message, in the chat template."""
    system_prompt: str | None = key(None, Tag.TOKENS | Tag.DATA_FILE)
    """For conversations that have none. It implies `as_chat`."""
    chat_template: str | None = key(None, Tag.TOKENS | Tag.DATA_FILE)
    """A Jinja file, or `plain` (User: and Assistant:). Unset: the tokenizer's."""
    chat_template_kwargs: dict[str, Any] = key({}, Tag.TOKENS | Tag.DATA_FILE)
    """The template's variables, as in `{enable_thinking: false}`. A row's own come first."""
    template_date: str | None = key(None, Tag.FREE)
    """The date that a template prints, as 2025-01-31. Unset: the day of the first launch."""
    max_prompt_tokens: int = key(2048, Tag.TOKENS | Tag.HISTORY, min=1)
    """The longest prompt."""
    max_response_tokens: int | None = key(None, Tag.TOKENS, min=1)
    """The longest answer in the data. Unset: what the model has room for."""
    too_long: str = key("error", Tag.TOKENS | Tag.DATA_FILE, choices=("error", "drop", "truncate"))
    """What to do with a longer row."""
    shuffle: bool = key(True, Tag.FIXED)
    """Shuffle the rows anew in each epoch."""


@dataclass(frozen=True, kw_only=True)
class Reward:
    fn: Any = key(None, Tag.HISTORY)
    """`FILE.py:NAME`, `MODULE:NAME`, `gsm8k`, `math`, `regex:PATTERN` or
    `classifier:MODEL[:LABEL]`; or a list of them."""
    weights: list[float] = key([], Tag.REWARD_FN)
    """A weight for each function. Unset: 1 each."""
    kwargs: dict[str, Any] = key({}, Tag.REWARD_FN)
    """Arguments for the functions, as in `{tolerance: 0.01}`. Each gets those that it takes."""
    model_weight: float = key(1.0, Tag.REPLAN)
    """The weight of the score of `models.reward`."""
    timeout_seconds: float = key(60.0, Tag.REWARD_FN, above=0)
    """The time limit on one call of a function."""
    on_error: str = key("stop", Tag.REWARD_FN, choices=("stop", "skip"))
    """When a function raises, dies or runs out of time: stop the run, or skip the sample."""
    on_none: str | None = key(None, Tag.FREE, choices=("leave_out", "invalid"))
    """When a function gives None: leave that function out of the sample's sum, as TRL does, or
    count the sample as invalid. Unset: `leave_out`, and a resumed run keeps its rule."""
    try_first: bool = key(True, Tag.REWARD_FN)
    """Call each function once before any job is queued. Turn it off for a function that works only
    on a compute node."""
    workers: int = key(1, Tag.REWARD_FN, min=1)
    """Processes that call the functions side by side, on each node that scores."""
    nodes: int | None = key(None, Tag.REWARD_FN, min=1)
    """The most nodes that score. Unset: all."""
    start_early: bool = key(True, Tag.REWARD_FN)
    """Score answers as they finish, while others are still sampled. For a function that keeps state
    from call to call, turn it off and set `reward.nodes=1`."""
    prompts_per_call: int = key(1, Tag.REWARD_FN, min=1)
    """One call gets all answers to this many prompts."""
    classifier_reads_prompt: bool = key(False, Tag.FREE)
    """A classifier sees the prompt before the answer."""


@dataclass(frozen=True, kw_only=True)
class Generation:
    max_new_tokens: int = key(256, Tag.REPLAN | Tag.HISTORY, min=1)
    """The longest answer, with its end token and any tools' results."""
    min_new_tokens: int = key(0, Tag.HISTORY | Tag.SAMPLING, min=0)
    """No end token is sampled among this many first tokens."""
    temperature: float = key(1.0, Tag.HISTORY | Tag.SAMPLING, min=0)
    """Divides the logits; 0 is greedy."""
    top_k: int = key(0, Tag.HISTORY | Tag.SAMPLING, min=0)
    """Sample among this many likeliest tokens; 0 is all."""
    top_p: float = key(1.0, Tag.HISTORY | Tag.SAMPLING, above=0, max=1)
    """Sample among the likeliest tokens of this mass."""
    samples_per_prompt: int = key(1, Tag.REPLAN | Tag.HISTORY | Tag.SAMPLING, min=1)
    """Answers (rollouts) to each prompt. GRPO's default is 8."""
    stop: list[str] = key([], Tag.HISTORY | Tag.SAMPLING)
    """Strings that end an answer. It keeps the token that completes one."""
    slices: int = key(1, Tag.REPLAN | Tag.SAMPLING, min=1)
    """Partial rollouts: an answer is sampled in this many slices, each by newer weights, so that no
    step waits for the longest answer. Tokens are up to `slices - 1` steps stale."""
    lag: int = key(0, Tag.REPLAN | Tag.SAMPLING, min=0)
    """Answers end this many steps before they are trained, so that generation can run beside
    training. Tokens are that much staler."""
    routing_replay: bool = key(False, Tag.REPLAN | Tag.HISTORY | Tag.SAMPLING)
    """In a mixture of experts, training takes the experts that each token took when it was sampled,
    and weights them by its own router."""
    tools: list[str] = key([], Tag.REPLAN | Tag.HISTORY | Tag.SAMPLING)
    """Functions that the model may call, each as `FILE.py:NAME`, with type hints and a Google
    docstring. Their results count towards `max_new_tokens`."""
    environment: str | None = key(None, Tag.REPLAN | Tag.HISTORY | Tag.SAMPLING)
    """`FILE.py:CLASS`, with `reset(**row)` and perhaps `get_reward()`. Its other public methods are
    tools, and each answer has its own instance."""
    max_turns: int | None = key(None, Tag.REPLAN | Tag.HISTORY | Tag.TOOLS, min=1)
    """The most turns whose calls are run; one more turn may follow. Unset: no limit."""
    tool_timeout_seconds: float = key(60.0, Tag.TOOLS, above=0)
    """The time limit on one call of a tool, of `reset` or of `get_reward`."""
    tool_max_bytes: int = key(100_000, Tag.TOOLS, min=1)
    """The largest result of a tool. A larger one becomes an error."""
    tool_workers: int | None = key(None, Tag.REPLAN | Tag.TOOLS, min=1)
    """The most processes that run tools for one dp replica. An environment holds one for a whole
    answer. Unset: as many as answers that are sampled at once."""

    @property
    def has_tools(self) -> bool:
        return bool(self.tools or self.environment)


@dataclass(frozen=True, kw_only=True)
class Train:
    steps: int = key(100, Tag.SHARED, min=0)
    """Steps in the whole run; 0 only evaluates."""
    passes: float | None = key(None, Tag.SHARED, above=0)
    """The run's length in passes over the data, which others call epochs. Give this or
    `train.steps`; a run stores the steps."""
    batch_size: int = key(16, Tag.FIXED | Tag.HISTORY, min=1)
    """Rows of data in a step, whatever the plan."""
    oversample: float = key(1.0, Tag.FIXED | Tag.HISTORY | Tag.SAMPLING, min=1)
    """Dynamic sampling: rows drawn for each one that is trained. Groups whose rewards are all equal
    are dropped first."""
    minibatches: int = key(1, Tag.REPLAN | Tag.HISTORY, min=1)
    """Optimizer updates that a step's samples are split into."""
    epochs: int = key(1, Tag.REPLAN | Tag.HISTORY, min=1)
    """Passes over a step's minibatches."""
    lr: float = key(1e-6, Tag.SHARED, min=0)
    """AdamW's learning rate."""
    warmup_steps: int = key(0, Tag.SHARED, min=0)
    """Steps over which the learning rate rises from zero."""
    schedule: str = key("constant", Tag.SHARED, choices=("constant", "linear", "cosine"))
    """The learning rate's decay after the warm-up."""
    final_lr_share: float = key(0.0, Tag.SHARED, min=0, max=1)
    """Where the decay ends, as a share of it."""
    beta1: float = key(0.9, Tag.SHARED, min=0, max=0.999999)
    """AdamW's first decay rate."""
    beta2: float = key(0.999, Tag.SHARED, min=0, max=0.999999)
    """AdamW's second decay rate."""
    eps: float = key(1e-8, Tag.SHARED, above=0)
    """AdamW's epsilon."""
    weight_decay: float = key(0.0, Tag.SHARED, min=0)
    """AdamW's decay; biases, norms and score heads are spared."""
    max_grad_norm: float = key(1.0, Tag.SHARED, min=0)
    """Gradients are clipped to this norm; 0 is off."""
    kl_coef: float = key(0.05, Tag.SHARED, min=0)
    """The weight of the KL penalty in PPO, GRPO and its variants; DAPO, GSPO and CISPO default to
    0. With 0 no reference runs, unless `models.ref.path` is set."""
    skip_zero_advantages: bool = key(True, Tag.REPLAN | Tag.SAMPLING)
    """In ReMax, and in GRPO without a KL penalty, samples whose advantage is zero skip the model.
    The gradient stays as it is."""
    ref_ema: float = key(0.0, Tag.REPLAN, min=0, max=1)
    """EMA: after each step the reference moves this share towards the actor."""
    router_aux_loss_coef: float = key(0.0, Tag.REPLAN | Tag.HISTORY, min=0)
    """The weight of the balancing loss of a mixture of experts. It costs one more forward pass. The
    value in the model's `config.json` is not used."""

    def __post_init__(self) -> None:
        if self.passes and self.steps != Train.steps:
            raise two_lengths(self.steps, self.passes)


def two_lengths(steps: Any, passes: Any) -> InputError:
    return InputError(
        f"train.steps={steps} and train.passes={passes} both set the run's length. Leave one out."
    )


@dataclass(frozen=True, kw_only=True)
class Eval:
    path: Any = key(None, Tag.REPLAN)
    """Held-out data, in any form that `data.path` takes. Each entry of a list is scored apart."""
    every_steps: int = key(10, Tag.FREE, min=1)
    """Steps between evaluations; also before and after the run."""
    max_rows: int | None = key(None, Tag.FREE, min=1)
    """Use only this many first rows of each set."""
    temperature: float | None = key(None, Tag.SAMPLING, min=0)
    """Unset: `generation.temperature`."""
    top_k: int | None = key(None, Tag.REPLAN | Tag.SAMPLING, min=0)
    """Unset: `generation.top_k`."""
    top_p: float | None = key(None, Tag.REPLAN | Tag.SAMPLING, above=0, max=1)
    """Unset: `generation.top_p`."""
    max_new_tokens: int | None = key(None, Tag.SAMPLING, min=1)
    """At most `generation.max_new_tokens`, which is its default."""
    samples_per_prompt: int | None = key(None, Tag.SAMPLING, min=1)
    """Answers to each row, and the largest K of pass@K. Unset: `generation.samples_per_prompt`. A
    greedy evaluation draws one."""
    save_answers: bool = key(True, Tag.SAMPLING)
    """Write every held-out answer to `eval_samples.jsonl`."""


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    every_steps: int = key(0, Tag.SHARED, min=0)
    """Steps between checkpoints; 0 leaves it to the clock."""
    every_minutes: float = key(30.0, Tag.SHARED, min=0)
    """The time between checkpoints, unless a write takes longer; 0 is off."""
    keep: int = key(2, Tag.SHARED, min=1)
    """Checkpoints to keep."""
    keep_best: str | None = key(None, Tag.FREE)
    """Also keep the checkpoint with the best value of this held-out metric, such as `reward`."""
    final: bool = key(True, Tag.SHARED)
    """Save and export after the last step. Benchmarks turn this off."""
    export_dtype: str | None = key(None, Tag.SHARED, choices=("float32", "bfloat16"))
    """The export's precision. Unset: the run's."""


@dataclass(frozen=True, kw_only=True)
class Search:
    seconds: float = key(50.0, Tag.REPLAN, above=0)
    """The most CPU time that the search may use."""
    proposals: int | None = key(None, Tag.REPLAN, min=1)
    """The most plans to propose. Unset: by the size of the problem."""
    early_stop: bool = key(True, Tag.REPLAN)
    """Stop once the best plan has long stayed the same."""
    learn: bool = key(True, Tag.REPLAN)
    """With `profile=auto`, correct times and lengths by the same job's last run."""
    replan: bool = key(False, Tag.JOB)
    """At a requeue, plan again from the run's own lengths if its answers have grown. The run then
    equals an unbroken one to rounding, and no longer bit for bit."""


@dataclass(frozen=True, kw_only=True)
class Workload:
    prompt_tokens: int | None = key(None, Tag.REPLAN | Tag.HISTORY, min=1)
    """The prompt length to plan for. Unset: the data's lengths."""
    response_tokens: int | None = key(None, Tag.REPLAN | Tag.HISTORY, min=1)
    """The mean response length to plan for, with any tools' results. Unset: the data's, the last
    run's, or the longest."""
    response_spread: float = key(0.0, Tag.REPLAN | Tag.HISTORY, min=0, max=10)
    """The responses' standard deviation, as a share of that mean."""
    force_lengths: bool = key(False, Tag.REPLAN | Tag.HISTORY | Tag.SAMPLING)
    """For benchmarks: answers end at lengths drawn from these two keys, and not at an end token."""
    skipped_share: float | None = key(None, Tag.REPLAN | Tag.SAMPLING, min=0, max=1)
    """The share of tokens that skip training, as their advantage is zero. Unset: the last run's, or
    none."""
    dropped_share: float | None = key(None, Tag.REPLAN, min=0, max=1)
    """The share of the drawn samples that an algorithm's own filter drops. Unset: the last run's,
    or only the rows beyond `train.batch_size`."""
    reward_seconds: float | None = key(None, Tag.REPLAN | Tag.HISTORY, min=0)
    """The time that one node's `reward.workers` processes together need for each sample.
    Unset: the last run's."""
    tool_turns: float | None = key(None, Tag.REPLAN | Tag.SAMPLING, min=0)
    """An answer's turns that call tools, as a mean. Unset: the last run's, or 1 if one of the next
    three keys is set."""
    tool_tokens: float | None = key(None, Tag.REPLAN | Tag.SAMPLING, min=0)
    """An answer's tokens that are tools' results, as a mean. Unset: the last run's, or none."""
    tool_seconds: float | None = key(None, Tag.REPLAN | Tag.SAMPLING, min=0)
    """An answer's time in tools, `reset` and `get_reward`, as a mean, without any wait for a
    free worker. Unset: the last run's, or none."""
    longest_tool_seconds: float | None = key(None, Tag.REPLAN | Tag.SAMPLING, min=0)
    """That time for a step's slowest answer. Unset: as far over the mean as in the last run, or as
    if all turns took as long."""


@dataclass(frozen=True, kw_only=True)
class WatchdogConfig:
    silent_seconds: float = key(120.0, Tag.JOB, above=0)
    """A rank is hung after this long with no heartbeat."""
    slow_factor: float = key(10.0, Tag.JOB, above=0)
    """A call is hung after this many times its prediction."""
    least_seconds: float = key(600.0, Tag.JOB, above=0)
    """No call counts as hung before this long."""


@dataclass(frozen=True, kw_only=True)
class Runtime:
    dtype: str | None = key(None, Tag.REPLAN | Tag.PROFILE, choices=("float32", "bfloat16"))
    """The precision of weights and activations. Unset: bfloat16 on CUDA, float32 on CPU."""
    kernels: str = key("auto", Tag.REPLAN | Tag.PROFILE, choices=("auto", "triton", "torch"))
    """`auto` is the fastest on CUDA, and `torch` on CPU. `triton` never uses flash-attn; on a CPU
    it runs in Triton's interpreter, slowly. `torch` is plain operators."""
    compile: bool = key(False, Tag.PROFILE)
    """Apply `torch.compile` where norm, rope and SwiGLU are plain torch."""
    cuda_graphs: bool = key(True, Tag.PROFILE | Tag.CUDA)
    """On CUDA, capture decoding in graphs."""
    deterministic: bool = key(False, Tag.PROFILE | Tag.CUDA)
    """On CUDA, use only deterministic kernels. With tools, also let decoding wait for each call."""
    bucket_mb: float = key(64.0, Tag.REPLAN, above=0)
    """The most that a reallocation moves in one batch."""
    count_tensors: bool = key(False, Tag.FREE)
    """On CPU, report live tensor bytes as peak memory, not the process's. Slow."""
    poison: bool = key(False, Tag.FREE)
    """Fill new and released buffers with NaN, to expose stale reads."""
