"""What a key's tags decide, and models in roles of the user's own."""

import json
from dataclasses import fields, is_dataclass, replace
from types import SimpleNamespace

import pytest

from conf.compose import compose
from conf.errors import InputError
from conf.keys import Tag, key
from conf.schema import KEYS, CacheKey, Config, tags_of
from conf.sections import Model
from profiler import cache
from runtime.data import prepare
from search.plan.graph_config import build_graph
from toolkit.campaign.cells import expand
from toolkit.campaign.file import read_campaign
from toolkit.campaign.ledger import Campaign
from toolkit.inputs.unused import unused_keys
from toolkit.lifecycle.resume import changed_keys, fixed_changes
from toolkit.planning import history

TEACHER = "algorithm.calls.ref_inf.model=teacher"
CHOSEN = (
    "cluster=slurm cluster.device=cuda cluster.nodes=3 cluster.hardware=h100 cluster.gpu_type=g "
    "cluster.partition=p cluster.constraint=c cluster.threads=3 cluster.cpus_per_device=5 "
    "cluster.prefix=[a] cluster.env.B=1 cluster.env.A=2 cluster.time=30 runtime.compile=true "
    "runtime.kernels=torch models.actor.path=llama-3-8b models.critic.path=real-7b "
    "models.critic.lr=1 data.path=synthetic data.as_chat=true data.shuffle=false "
    "data.chat_template_kwargs={a:1} data.template_date=2025-01-31 reward.fn=[gsm8k,math] "
    "reward.weights=[1,2] train.epochs=2 generation.temperature=1 generation.top_k=4 "
    "workload.response_tokens=9 seed=3"
)


@pytest.fixture
def cache_names(monkeypatch):
    monkeypatch.setattr(cache, "installed_version", lambda package: "1")
    monkeypatch.setattr(prepare, "printed_date", lambda *_: None)

    def names(config):
        recipe = prepare.Recipe(
            form="prompts",
            settings=config.data,
            tokenizer=SimpleNamespace(fingerprint="f", template="t"),
            end_tokens=[1],
            limits=SimpleNamespace(prompt_room=1, positions=2, vocab=3),
        )
        return {
            Tag.TOKENS: recipe.fingerprint,
            Tag.PROFILE: cache.file_name(config),
            Tag.HISTORY: history._file(config).name,
        }

    return names


def cells_of(folder, base, grid):
    (path := folder / "c.yaml").write_text(json.dumps({"run_dir": "c", "base": base, "grid": grid}))
    return expand(read_campaign(path), Campaign(folder))


def with_value(section, name, value):
    first, _, rest = name.partition(".")
    if isinstance(section, dict):
        return section | {first: with_value(section[first], rest, value)}
    inner = with_value(getattr(section, first), rest, value) if rest else value
    return replace(section, **{first: inner})


def another_value(name):
    declared = KEYS[name]
    if choices := declared.bounds.choices:
        return next(each for each in choices[1:] + choices if each != declared.default)
    if isinstance(declared.default, list | dict):
        return ["--a"] if isinstance(declared.default, list) else {"name": "a"}
    if isinstance(declared.default, int | float):
        return not declared.default if declared.type is bool else declared.default + 1
    return 1 if declared.type == int | None else "1"


def test_a_key_cannot_be_declared_without_its_tags_and_meaning():
    with pytest.raises(TypeError, match="tags"):
        key(0)
    sections = [Model, *(item.type for item in fields(Config) if is_dataclass(item.type))]
    for section in (Config, *sections):
        for item in fields(section):
            if item.type not in (*sections, dict[str, Model]):
                assert isinstance(item.metadata.get("tags"), Tag), f"declare {item.name} by key()"
    assert all(each.meaning for each in KEYS.values())


def test_a_cache_is_named_by_just_the_keys_that_are_tagged_for_it(cache_names):
    base = with_value(Config(), "workload.response_tokens", 8)  # Forced lengths need it.
    before = cache_names(base)
    for name in KEYS.keys() - {"algorithm"}:
        if ".NAME." not in name:
            after = cache_names(with_value(base, name, another_value(name)))
            changed = {tag for tag in before if after[tag] != before[tag]}
            tagged = {tag for tag in before if tag in tags_of(name)}
            # A calibration corrects one profile.
            assert changed == tagged | ({Tag.HISTORY} if Tag.PROFILE in tagged else set()), name


def test_a_key_that_is_tagged_later_counts_only_once_it_is_set(monkeypatch):
    monkeypatch.setitem(KEYS, "seed", replace(KEYS["seed"], tags=Tag.PROFILE))
    assert CacheKey(Config(), Tag.PROFILE).rest() == []
    assert CacheKey(Config(seed=1), Tag.PROFILE).rest() == [("seed", 1)]


def test_stored_caches_and_campaigns_keep_their_names(cache_names, tmp_path):
    assert cache_names(compose(CHOSEN.split())) == {
        Tag.TOKENS: "73cf7c25efb11f566aafbc367cb9b6b1",
        Tag.PROFILE: "cuda-2x1-bfloat16-91a918a893f5.json",
        Tag.HISTORY: "4d8138ea61ca80f6.json",
    }
    cells = cells_of(tmp_path, CHOSEN.split(), {"train.lr": [1e-6, 1]})
    assert [each.name for each in cells] == ["2a083695d239-1", "d342563662c4-1"]
    assert cells[0].task == cells[1].task


def test_cells_share_a_plan_only_if_they_run_the_same_calls(tmp_path):
    none, weak, strong = cells_of(tmp_path, ["algorithm=grpo"], {"train.kl_coef": [0, 0.1, 0.2]})
    assert none.task != weak.task == strong.task


@pytest.mark.parametrize(
    ("keys", "sentence"),
    [
        ("train.kl_coef=0 train.ref_ema=0.1", "train.ref_ema has no effect: without a KL penalty"),
        ("algorithm=dpo algorithm.correction=mask", "algorithm.correction has no effect: no model"),
        ("algorithm.correction_cap=3", "corrects only stale samples"),
        ("algorithm.correction=mask generation.temperature=0", "greedy answers get no"),
        ("generation.lag=1 algorithm.correction_floor=0.1", "only algorithm.correction=mask"),
        ("generation.lag=1 algorithm.correction_cap=3", ""),
    ],
)
def test_an_idle_correction_or_reference_draws_a_warning(keys, sentence):
    config = compose(keys.split())
    said = unused_keys(config, build_graph(config))
    assert len(said) == bool(sentence) and sentence in "".join(said)


def test_a_role_of_the_users_own_has_the_keys_of_any_model(tmp_path):
    (tmp_path / "mine.yaml").write_text("models: {teacher: {path: 0123, random_weights: yes}}")
    config = compose([TEACHER, "models.teacher.lr=1e-5"], [tmp_path], "mine")
    assert config.models["teacher"] == Model(path="0123", random_weights=True, lr=1e-5)
    config.save(tmp_path / "config.yaml")
    assert Config.load(tmp_path / "config.yaml") == config
    assert unused_keys(config, build_graph(config)) == [
        "models.teacher.lr has no effect: ppo does not train that model."
    ]
    scoring = with_value(config, "models.teacher.head", "value")
    assert fixed_changes(changed_keys(config, scoring)) == ["models.teacher.head: unset -> value"]
    with pytest.raises(InputError, match="ref_inf has no output logprobs"):
        build_graph(scoring)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("models.teachr.path=a", "Did you mean models.teacher.path"),
        ("models.judge.path=a", r"ppo use actor, critic, teacher, and no `judge`\. For a further"),
        ("models.teacher.pth=a", "Did you mean models.teacher.path"),
        ("models.critc.lr=1", "Did you mean models.critic.lr"),
        ("models.teacher.lr=-1", "models.teacher.lr=-1.0 must be at least 0"),
        ("models={teacher:{lr:a}}", "models.teacher.lr must be a number"),
        ("models.actor=a", "Did you mean models.actor.path"),
        ("models.actor.head=value", "models.actor.head is always lm"),
    ],
)
def test_a_bad_role_is_named(override, message):
    with pytest.raises(InputError, match=message):
        compose([TEACHER, override])


def test_a_campaign_varies_a_teacher_and_refuses_a_misspelled_role(tmp_path):
    grid = {"models": {"teacher": {"path": ["tiny", "qwen3-8b"]}}}
    cells = cells_of(tmp_path, [TEACHER], grid)
    assert [each.config.models["teacher"].path for each in cells] == ["tiny", "qwen3-8b"]
    with pytest.raises(InputError, match=r"Did you mean models\.actor\.path"):
        cells_of(tmp_path, [], {"size": {"a": {"seed": 1}, "b": {"models.actr.path": "tiny"}}})
