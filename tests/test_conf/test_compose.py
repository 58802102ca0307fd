import pytest

from conf.compose import compose
from conf.config_files import BUILT_IN
from conf.errors import InputError
from conf.files import read_document
from conf.schema import Config
from tests.support.shared import ROOT
from toolkit.reference import page


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stpes=3", "train.stpes is not a config key. Did you mean train.steps"),
        ("+custom_reward_function.reward_kwargs.a=1", "Did you mean reward.kwargs.a"),
        ("actor_rollout_ref.actor.kl_loss_type=kl", "KL estimator is fixed"),
        ("actor_rollout_ref.model.use_remove_padding=true", "always packed"),
        ("trainer.val_before_train=false", "always evaluates before training"),
        ("trainer.critic_warmup=0", "no critic warm-up"),
        ("generation.top_k=-1", "0 means all tokens"),
        ("eval.top_k=-1", "0 means all tokens"),
        ("train.steps=many", "train.steps must be a whole number, not 'many'"),
        ("train.steps=0", "train.steps=0 only evaluates, and eval.path is not set"),
        ("train.lr=nan", "must be a finite number"),
        ("algorithm=gpro", "Choose from .*grpo"),
        ("algorithm.lamb=1", "not an option of ppo. Did you mean lam"),
        ("algorithm.gamma=2", "algorithm.gamma=2 must be at most 1"),
        ("algorithm.gamma=high", "algorithm.gamma must be a number, not 'high'"),
        ("algorithm.gamma=true", "algorithm.gamma must be a number, not True"),
        ("reward.weights=[1,nan]", r"reward.weights\[1\]=nan must be a finite number"),
        ("generation.min_new_tokens=999", "is over generation.max_new_tokens"),
        ("steps", "not of the form KEY=VALUE"),
    ],
)
def test_a_bad_key_is_named(override, message):
    with pytest.raises(InputError, match=message):
        compose([override])


@pytest.mark.parametrize("text", ["a,b=c", "${oc.env:HOME}", "$(ls) `ls` ü 'x", "[1]", "12:00:00"])
def test_a_text_value_is_taken_as_typed_and_stored_whole(tmp_path, text):
    config = compose([f"run_dir={text}"])
    config.save(tmp_path / "config.yaml")
    assert config.run_dir == text and Config.load(tmp_path / "config.yaml") == config


def test_an_unquoted_time_in_yaml_keeps_its_meaning(tmp_path):
    (tmp_path / "cluster").mkdir()
    (tmp_path / "cluster/mine.yaml").write_text("launcher: slurm\ntime: 12:00:00\n")
    assert compose(["cluster=mine"], [tmp_path]).cluster.time == "12:00:00"


@pytest.mark.parametrize(
    ("text", "message"),
    [("format: 2", "upgrade"), ("calls: {}", "format: 1"), ("[" * 50_000, "cannot be parsed")],
    ids=["newer", "no format", "nested"],
)
def test_a_file_of_no_known_format_is_refused(tmp_path, text, message):
    (tmp_path / "plan.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_document(tmp_path / "plan.yaml")


def test_the_reference_page_has_every_key_and_option():
    written = (ROOT / "docs/configuration.md").read_text()
    assert written == page(), "run `make docs`"
    structure = {"name", "module", "data", "limits", "calls", "least_samples_per_prompt"}
    structure |= {"optional_calls", "zero_advantage", "shared_options"}
    sections = dict(each.split("\n", 1) for each in written.split("## algorithm=")[1:])
    for path in (BUILT_IN / "algorithm").glob("*.yaml"):
        section = sections.get(path.stem, "")
        section += sections["grpo"] * ("the options of `grpo`" in section)
        for option in compose([f"algorithm={path.stem}"]).algorithm.keys() - structure:
            assert f"`algorithm.{option}`" in section


@pytest.mark.parametrize(
    "keys",
    [("trainer.nnodes", "data.train_files"), ("algorithm.adv_estimator", "algorithm.kl_penalty")],
)
def test_all_unknown_keys_are_named_at_once(keys):
    with pytest.raises(InputError) as refusal:
        compose(["seed=1", *(f"{key}=1" for key in keys)])
    assert [line.split()[0] for line in str(refusal.value).splitlines()] == [*keys]
